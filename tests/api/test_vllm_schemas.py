"""`tecore.ops` takes the arguments of vLLM 0.32's CPU ops, in their order and by their names."""

import inspect

import numpy as np
import pytest
from support import F32, rope_table

from tecore import ops

SCALES = "k_scale=1.0 v_scale=1.0 kv_cache_dtype='auto'"
# The names and defaults in the schemas that vLLM registers in torch.ops._C.
RECORDED = {
    "rms_norm": "out input weight epsilon",
    "fused_add_rms_norm": "input residual weight epsilon",
    "static_scaled_int8_quant": "out input scale azp",
    "dynamic_scaled_int8_quant": "out input scale azp",
    **dict.fromkeys(
        "silu_and_mul gelu_and_mul gelu_tanh_and_mul gelu_tanh gelu_new gelu_fast "
        "gelu_quick".split(),
        "out input",
    ),
    "rotary_embedding": "positions query key head_size cos_sin_cache is_neox rope_dim_offset=0 "
    "inverse=False",
    "create_onednn_mm_handler": "b primitive_cache_size",
    "onednn_mm": "c a bias handler_tensor",
    "create_onednn_scaled_mm_handler": "b b_scales output_type dynamic_act_quant use_azp "
    "primitive_cache_size",
    "onednn_scaled_mm": "c a a_scales azp azp_adj bias handler_tensor",
    "release_dnnl_matmul_handler": "handler",
    "get_scheduler_metadata": "num_req num_heads_q num_heads_kv head_dim seq_lens dtype "
    "query_start_loc casual window_size isa_hint enable_kv_split dynamic_causal "
    "kv_cache_dtype='auto'",
    "cpu_attn_reshape_and_cache": f"key value key_cache value_cache slot_mapping isa {SCALES}",
    "cpu_attention_with_kv_cache": "query key_cache value_cache output query_start_loc seq_lens "
    "scale causal alibi_slopes sliding_window_size block_table softcap scheduler_metadata s_aux "
    f"dynamic_causal {SCALES}",
    "mla_decode_kvcache": "out query kv_cache scale block_tables seq_lens",
    "prepack_moe_weight": "weight packed_weight isa",
    "cpu_fused_moe": "output input w13 w2 w13_bias w2_bias topk_weights topk_id skip_weighted act "
    "isa",
}


@pytest.mark.parametrize("name", sorted(set(ops.__all__) - {"handler_info"}))
def test_each_of_vllms_names_reaches_its_position(name):
    function, theirs = getattr(ops, name), [word.partition("=") for word in RECORDED[name].split()]
    renamed = getattr(function, "other_names", {})
    ours = inspect.signature(function).parameters
    assert [renamed.get(word, word) for word, _, _ in theirs] == list(ours)
    for word, _, default in theirs:
        assert not default or repr(ours[word].default) == default


def test_an_argument_goes_by_either_name_but_not_both():
    a, c = np.ones((2, 4), F32), np.zeros((2, 2), F32)
    handler = ops.create_onednn_mm_handler(a.T, 1)
    ops.onednn_mm(c=c, a=a, bias=None, handler_tensor=np.int64([handler]))
    assert (c == 4).all()
    with pytest.raises(TypeError, match="both handler_tensor and handler"):
        ops.onednn_mm(c, a, None, handler=handler, handler_tensor=handler)


@pytest.mark.parametrize("option", [{"rope_dim_offset": 2}, {"inverse": True}], ids=str)
def test_rotary_options_may_only_have_their_defaults(option):
    query = np.ones((1, 8), F32)
    arguments = np.int64([1]), query, None, 8, rope_table(2, 8, F32), True
    with pytest.raises(ValueError, match="only 0 and False"):
        ops.rotary_embedding(*arguments, **option)
    assert (query == 1).all()
    ops.rotary_embedding(*arguments, 0, False)
    assert query[0, 0] == pytest.approx(np.cos(1) - np.sin(1))

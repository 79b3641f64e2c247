"""Any architecture gives the same logits after `accelerate`, and says why it left what it left.

TECORE_TEST_ALL=1 tries every text model that transformers has, and not only the awkward ones.
"""

import contextlib
import copy
import os

import pytest
import torch
import transformers
from tiny import batch
from transformers.models.auto import modeling_auto

from tecore.torch import accelerate

pytestmark = pytest.mark.usefixtures("no_grad")
TASKS = {
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
TASK_OF = {family: task for task, families in TASKS.items() for family in families}
AWKWARD = "t5 mamba jamba bart gpt_neox gpt_oss modernbert deberta-v2 flaubert xlm axk2".split()
SMALL = {
    128: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "vocab_size decoder_vocab_size vocab_size_per_layer_input pooler_hidden_size",
    96: "intermediate_size d_ff ffn_dim n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size expert_ffn_hidden_size",
    64: "head_dim d_kv kv_channels global_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers n_head n_heads "
    "num_decoder_layers num_attention_heads num_heads num_key_value_heads num_experts_per_tok "
    "encoder_attention_heads decoder_attention_heads attention_heads moe_k attn_layer_period",
    1: "n_group topk_group attn_layer_offset bos_token_id eos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
LARGEST = 20_000_000


def shrunk(family):
    """A tiny model, with its logits. Raises if transformers cannot make or run one this way."""
    kind = transformers.CONFIG_MAPPING[family]
    present = kind().to_dict()
    sizes = {name: size for size, names in SMALL.items() for name in names.split()}
    config = kind(**{name: size for name, size in sizes.items() if name in present})
    make = getattr(transformers, TASK_OF[family]).from_config
    with torch.device("meta"):
        if make(copy.deepcopy(config)).num_parameters() > LARGEST:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    model, inputs = make(config, dtype=torch.float32).eval(), batch(12, 7, side="right")
    for parameter in model.parameters():
        parameter.add_(0.02 * torch.randn_like(parameter))
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    wanted = logits(model, inputs)
    with contextlib.suppress(Exception):  # not all can generate at these sizes
        wanted += decoded(model)
    return model, inputs, wanted


def logits(model, inputs):
    """With padding and without, which take different paths."""
    torch.manual_seed(0)
    unpadded = {name: each[:1] for name, each in inputs.items()}
    return [model(**each).logits for each in (inputs, unpadded)]


def decoded(model):
    """The logits of a few steps through its cache. Only one token may be chosen."""
    torch.manual_seed(0)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"max_new_tokens": 3, "num_beams": 1, "prefix_allowed_tokens_fn": lambda *_: [5]}
    return list(model.generate(**batch(12, 7), **options).logits)


@pytest.mark.parametrize("family", TASK_OF if os.environ.get("TECORE_TEST_ALL") else AWKWARD)
def test_the_same_logits(family):
    try:
        model, inputs, wanted = shrunk(family)
    except Exception as error:
        assert family not in AWKWARD, error
        pytest.skip(f"transformers cannot shrink {family}: {error!r:.100}")
    count, report = model.num_parameters(), accelerate(model)
    assert report.swapped
    assert all(report.left.values())
    assert model.num_parameters() == count
    results = logits(model, inputs) + (decoded(model) if wanted[2:] else [])
    for found, exact in zip(results, wanted, strict=True):
        size = exact.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(found, exact, rtol=0, atol=3e-4 * size, equal_nan=True)

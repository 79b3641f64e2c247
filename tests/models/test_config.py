"""What Decoder reads from a config, and what it refuses. No kernel runs here."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.config import OPTIONS
from tecore.models.graph import Node
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.tracer import trace_model

SIZES = {"hidden_size": 4096, "intermediate_size": 64, "num_hidden_layers": 30, "vocab_size": 96}
SIZES |= {"num_attention_heads": 32, "pad_token_id": 0}
RUNNING = "llama mistral ministral mixtral qwen2 qwen3 qwen3_moe phi3 gpt_oss".split()
RUNNING += "gemma gemma2 gemma3_text gemma4_text gemma4_unified_text granite granitemoe".split()
RUNNING += "smollm3 olmo2 olmo3 ministral3 qwen2_moe glm4_moe glm4_moe_lite deepseek_v2".split()
RUNNING += "deepseek_v3 qwen2_vl_text qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text".split()
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1.25] * 48, "long_factor": list(np.linspace(1, 60, 48))}


def config(model_type="llama", **fields):
    experts = {"num_experts_per_tok": 6} if model_type == "deepseek_v2" else {}  # it has no default
    return {"model_type": model_type, **SIZES, **experts, **fields}


def traced(written, kind=Node):
    nodes = trace_model(DeclaredCheckpoint(written)).nodes
    return [each for each in nodes if isinstance(each, kind)]


def maths_of(written):
    """All that the trace says, in a form that compares."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, np.ndarray) or hasattr(value, "shape"):
            return value.shape
        return getattr(value, "shapes", None) or getattr(value, "__name__", value)

    skipped = "inputs", "outputs", "source"
    return [
        (
            type(node),
            node.result.width,
            plain({k: v for k, v in vars(node).items() if k not in skipped}),
        )
        for node in traced(written)
    ]


def saved_by_transformers(written):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoConfig.for_model(**copy.deepcopy(written))


@pytest.mark.parametrize("model_type", RUNNING)
def test_absent_fields_take_the_defaults_of_transformers(model_type):
    written = config(model_type)
    assert maths_of(written) == maths_of(saved_by_transformers(written).to_dict())


@pytest.mark.parametrize(
    "written",
    [
        config(rope_theta=5e5, rope_scaling=LLAMA_3 | {"original_max_position_embeddings": 8192}),
        config(rope_scaling={"type": "linear", "factor": 2.5}),
        config("qwen2", rope_theta=1000000, rope_scaling=YARN),
        config("qwen3", rope_scaling=YARN | {"beta_fast": 16, "attention_factor": 1.5}),
        config("qwen3", rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}),
        config("qwen3", rope_scaling=YARN | {"attn_factor": 0.8782488562869419}),
        config("gpt_oss"),
        config("ministral3"),
        config(
            "phi3",
            partial_rotary_factor=0.75,
            max_position_embeddings=131072,
            rope_scaling=FACTORS | {"type": "su"},
        ),
    ],
    ids=[
        "llama3",
        "linear",
        "yarn",
        "yarn-given",
        "yarn-mscale",
        "yarn-attn-factor",
        "yarn-untruncated",
        "yarn-by-default",
        "longrope",
    ],
)
def test_angles_are_those_of_transformers(written):
    theirs = saved_by_transformers(written)
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    compute = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]]
    for given_config in written, theirs.to_dict():
        rotary = traced(given_config, Rotation)[0].rotary
        frequencies, gain = compute(theirs)
        np.testing.assert_allclose(rotary.frequencies, frequencies, rtol=1e-5)
        assert rotary.gain == pytest.approx(gain)
        long = compute(theirs, seq_len=10**6)[0]
        np.testing.assert_allclose(rotary.long_frequencies or rotary.frequencies, long, rtol=1e-5)


def test_a_null_window_is_none_and_an_absent_one_is_the_default():
    assert traced(config("mistral"), Attention)[0].window == 4096
    assert traced(config("mistral", sliding_window=None), Attention)[0].window is None
    assert traced(config("qwen2", sliding_window=8), Attention)[-1].window is None


@pytest.mark.parametrize("model_type", ["mistral", "mixtral", "ministral3", "gemma2", "phi3"])
def test_only_qwen_and_smollm_have_a_switch_for_the_window(model_type):
    written = config(model_type, sliding_window=9, use_sliding_window=False)
    assert traced(written, Attention)[0].window == 9


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_use_qk_norm_only_restates_qwen_3(model_type):
    assert maths_of(config(model_type, use_qk_norm=True)) == maths_of(config(model_type))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt_oss", {"swiglu_limit": 7.0}),
        ("llama", {"use_sliding_window": False, "sliding_window": 8, "num_local_experts": 1}),
        ("gemma2", {"attn_logit_softcapping": 0, "partial_rotary_factor": 1.0}),
    ],
)
def test_numbers_and_flags_may_be_written_as_text(family, fields):
    quoted = {key: str(value) for key, value in fields.items()}
    expected = maths_of(config(family, **fields))
    assert maths_of(config(family, **quoted)) == expected


@pytest.mark.parametrize(
    ("written", "named"),
    [
        (config("falcon"), "model type 'falcon'.*llama"),
        (config(""), "model type ''"),
        ({"model_type": "mllama", "text_config": config()}, "mllama"),
        (config(architectures=["LlamaForSequenceClassification"]), "architectures"),
        (config(hidden_act="xielu"), "hidden_act = 'xielu'"),
        (config(rope_scaling={"type": "dynamic", "factor": 2}), "rope_scaling.type = 'dynamic'"),
        (config(rope_scaling={"type": "linear"}), "rope_scaling.factor is missing"),
        (config(rope_scaling={"beta_fast": 2}), "rope_scaling.rope_type is missing"),
        (config(rope_parameters={"mrope_section": [16]}), "mrope_section"),
        (config(rope_parameters={"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (config(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (config(rope_interleaved=True), "rope_interleaved"),
        (config(sliding_window=512), "sliding_window"),
        (config(num_local_experts=8), "num_local_experts"),
        (config(is_causal=False), "is_causal"),
        (config(rms_norm_eps="small"), "rms_norm_eps"),
        (config(head_dim=100), "head_dim"),
        (config("mistral", attention_bias=True), "attention_bias"),
        (config("qwen2", layer_types=["linear_attention"] * 30), "layer_types"),
        (config("qwen2", layer_types=["full_attention"]), "layer_types"),
        (config("qwen2", dual_chunk_attention_config={"chunk_size": 8}), "dual_chunk"),
        (config("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (config("gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (config("phi3", rope_scaling=FACTORS | {"type": "longrope"}), "short_factor"),
        (config("mixtral", num_experts_per_tok=9), "num_experts_per_tok"),
        (config("gemma4_text", use_bidirectional_attention="all"), "bidirectional"),
        (config("gemma4_text", per_layer_config={"5": {"sliding_window": 3}}), "5.sliding_window"),
        (config("gemma4_text", num_kv_shared_layers=28), "num_kv_shared_layers"),
        (config("gemma4_text", enable_moe_block=True), "num_experts is missing"),
        (config("smollm3", no_rope_layers=[1]), "no_rope_layers"),
        (config("olmo2", clip_qkv=8), "clip_qkv"),
        (config("deepseek_v2", topk_method="noaux_tc"), "topk_method"),
        (config("deepseek_v3", partial_rotary_factor=0.5), "partial_rotary_factor"),
        (config("deepseek_v3", rope_parameters={"llama_4_scaling_beta": 0.1}), "scaling_beta"),
        (config("glm4_moe_lite", mlp_layer_types=["hash"] * 30), "mlp_layer_types"),
        (config("gpt_oss", swiglu_limit=10), "swiglu_limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_maths_is_refused_by_name(written, named):
    with pytest.raises(ValueError, match=named):
        maths_of(written)


_keys = st.sampled_from(
    sorted({*OPTIONS, *YARN, *LLAMA_3, *FACTORS, "rope_theta", "layer_types", "mlp_only_layers"})
)
_values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from(["yarn", "llama3", "longrope", "linear", ""]),
    st.lists(st.integers(0, 2) | st.text(max_size=1), max_size=2),
)
_changes = st.dictionaries(_keys, _values, max_size=2)


@settings(max_examples=max(100, settings().max_examples))
@given(st.sampled_from(RUNNING), _changes, _changes)
def test_a_fuzzed_config_is_read_or_refused(model_type, changes, scaling):
    try:
        written = config(model_type, num_hidden_layers=2, rope_scaling=YARN | scaling)
        rotations = traced(written | changes, Rotation)
    except ValueError as error:
        assert any(key in str(error) for key in [*changes, *scaling, "rope_scaling"])
    else:
        assert all(np.isfinite(each.rotary.table(2, 2)).all() for each in rotations)

"""What a GGUF file's keys mean, as llama.cpp's loader reads them. No kernel runs here."""

import math

import numpy as np
import pytest

from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.gguf_config import GgufSettings, config_from_gguf, family_in
from tecore.models.nodes.attention import Attention, Rotation
from tecore.models.nodes.products import Routing
from tecore.models.nodes.rows import Rowwise
from tecore.models.tracer import trace_model

SIZES = {"block_count": 6, "context_length": 4096, "embedding_length": 64}
SIZES |= {"feed_forward_length": 96, "attention.head_count": 4}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-6}
EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
LATENT = EXPERTS | {"attention.kv_lora_rank": 32, "rope.dimension_count": 8}
LATENT |= {"attention.key_length": 24, "attention.value_length": 16}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN |= {"rope.scaling.original_context_length": 1024}
GAIN = 1 + 0.1 * math.log(4)
WINDOW = {"attention.sliding_window": 512}


def traced(architecture, keys, kind, others=(), tensors=()):
    metadata = {f"{architecture}.{key}": value for key, value in (SIZES | keys).items()}
    metadata |= {"general.architecture": architecture, **dict(others)}
    file = GgufSettings(metadata, dict.fromkeys(["token_embd.weight", *tensors], (96, 64)), list)
    config = config_from_gguf(file, *family_in(file))
    return [x for x in trace_model(DeclaredCheckpoint(config)).nodes if isinstance(x, kind)]


def angles(theta, factor=1.0):
    return pytest.approx(theta ** -(np.arange(8) / 8) / factor)


@pytest.mark.parametrize(
    ("architecture", "keys", "gain"),
    [
        ("qwen3", YARN | {"rope.scaling.yarn_attn_factor": 0.87825}, 1.1386294),
        ("qwen3", YARN | {"rope.scaling.attn_factor": 0.5}, GAIN / 2),
        ("llama", {"rope.scaling.attn_factor": 1.25}, 1.25),
        ("llama", YARN | {"rope.scaling.type": "none"}, 1),
        ("mistral3", YARN, GAIN),
        ("mistral3", YARN | {"rope.scaling.yarn_log_multiplier": 1.0}, 1),
    ],
)
def test_the_gain_of_the_angles(architecture, keys, gain):
    assert traced(architecture, keys, Rotation)[0].rotary.gain == pytest.approx(gain)


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"rope.scale_linear": 2.0}, 2),
        ({"rope.scale_linear": 2.0, "rope.scaling.factor": 4.0}, 4),
        ({"rope.scale_linear": 2.0, "rope.scaling.factor": 0.0}, 1),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, 1),
        ({"rope.scaling.type": "linear"}, 1),
    ],
)
def test_the_newer_spelling_of_the_factor_wins(keys, factor):
    assert traced("llama", keys, Rotation)[0].rotary.frequencies == angles(1e4, factor)


@pytest.mark.parametrize(
    ("keys", "local", "theta", "factor"),
    [
        ({"block_count": 34}, 1e4, 1e6, 8),  # as Ollama ships them
        ({"block_count": 26}, 1e4, 1e6, 1),
        (
            {"block_count": 48, "rope.local.freq_base": 2e4, "rope.global.freq_base": 2e6},
            2e4,
            2e6,
            8,
        ),
        ({"block_count": 34, "rope.freq_base": 1e6}, 1e4, 1e6, 1),
        (
            {"rope.freq_base": 1e6, "rope.freq_base_swa": 3e4, "rope.scaling.factor": 2.0},
            3e4,
            1e6,
            2,
        ),
        (
            {"rope.freq_base_swa": 3e4, "rope.local.freq_base": 2e4, "rope.freq_base": 1e6},
            3e4,
            1e6,
            1,
        ),
    ],
)
def test_the_angles_of_gemma_3(keys, local, theta, factor):
    rotations = traced("gemma3", WINDOW | keys, Rotation)[::2]
    assert rotations[0].rotary.frequencies == angles(local)
    assert rotations[5].rotary.frequencies == angles(theta, factor)


@pytest.mark.parametrize(
    ("architecture", "keys", "windows"),
    [
        ("gemma2", {}, [4096, None] * 3),
        ("gemma3", {}, [None] * 6),
        ("gemma3", WINDOW | {"attention.sliding_window_pattern": 3}, [512, 512, None] * 2),
        (
            "gemma3",
            {"attention.sliding_window": 0, "attention.sliding_window_pattern": 3},
            [None] * 6,
        ),
        ("olmo2", WINDOW, [512, 512, 512, None, 512, 512]),
        ("olmo2", {"attention.sliding_window": 0}, [None] * 6),
        ("phi3", {"attention.sliding_window": 0}, [None] * 6),
    ],
)
def test_windows(architecture, keys, windows):
    assert [each.window for each in traced(architecture, keys, Attention)] == windows


def test_absent_keys_take_the_defaults_of_llama_cpp():
    assert traced("gemma2", {}, Attention)[0].settings["softcap"] == 50
    assert traced("gemma2", {}, Rowwise)[-1].constants == {"cap": 30}
    assert traced("granite", {"logit_scale": 2.0}, Attention)[0].settings["scale"] == 16**-0.5
    assert traced("smollm3", {}, Rotation)[0].rotary.frequencies == angles(1e4)
    assert len(traced("smollm3", {}, Rotation)) == 2 * 5
    for architecture, keys in ("glm4moe", EXPERTS), ("deepseek2", LATENT):
        routings = traced(architecture, keys, Routing)
        found = [routings[0].settings[key] for key in ("renormalize", "scale", "groups")]
        assert (len(routings), found) == (6, [False, 1, 1])


def test_the_scoring_of_deepseek():
    def scoring(keys, tensors=()):
        return traced("deepseek2", LATENT | keys, Routing, (), tensors)[0].settings.get("scoring")

    assert (
        scoring({"expert_gating_func": 2}) == scoring({}, ["blk.1.exp_probs_b.bias"]) == "sigmoid"
    )
    assert scoring({"expert_gating_func": 1}) is scoring({}) is None


def test_a_granite_4_with_no_mamba_layer():
    keys = {"attention.head_count_kv": [2] * 6, "expert_count": 0, "ssm.conv_kernel": 4}
    keys |= {"expert_shared_feed_forward_length": 96, "rope.scaling.finetuned": True}
    assert traced("granite", keys, Attention)[0].kv_heads == 2


@pytest.mark.parametrize(
    ("architecture", "keys", "named"),
    [
        ("llama", {"attention.max_alibi_bias": 8.0}, "max_alibi_bias"),
        ("llama", {"attention.causal": False}, "is_causal"),
        ("llama", {"attention.value_length": 8}, "value_length"),
        ("llama", {"rope.dimension_count": 8}, "partial_rotary_factor"),
        ("llama", {"rope.scaling.alpha": 2.0}, "alpha"),
        ("llama", {"rope.scaling.type": "dynamic"}, "rope.scaling.type"),
        ("llama", {"attention.head_count_kv": [1, 2] * 3}, "num_key_value_heads"),
        ("qwen3", YARN | {"rope.scaling.yarn_log_multiplier": 0.5}, "yarn_log_multiplier"),
        ("qwen3moe", EXPERTS | {"expert_group_count": 2}, "expert_group_count"),
        ("gemma2", {"rope.freq_base_swa": 5e4}, "freq_base_swa"),
        ("granite", {"rope.scaling.finetuned": False}, "finetuned"),
        ("mistral3", {"realtime.delay_tokens": 6}, "delay_tokens"),
        ("glm4moe", EXPERTS | {"expert_gating_func": 1}, "expert_gating_func"),
        ("deepseek2", LATENT | {"expert_gating_func": 4}, "expert_gating_func"),
        ("deepseek2", LATENT | {"attention.temperature_scale": 0.1}, "temperature_scale"),
        ("deepseek2", LATENT | {"rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ("gemma4", WINDOW, "sliding_window_pattern"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_maths_is_refused_by_name(architecture, keys, named):
    with pytest.raises(ValueError, match=named):
        traced(architecture, keys, Attention)


def test_weights_in_another_basis_are_refused():
    with pytest.raises(ValueError, match=r"prism\.hadamard\.version"):
        traced("qwen3", {}, Attention, {"prism.hadamard.version": 1})

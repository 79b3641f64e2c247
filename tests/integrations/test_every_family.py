"""`accelerate` on each family of `Decoder`'s: the whole step, or else the modules and a reason."""

import pytest
from tiny import EXPERTS, FAMILIES, MIXED, assert_close, assert_generates_alike, batch, pair

import tecore
from tecore.integrations.hf.batch import Batch
from tecore.models import family as registry
from tecore.models.families.llama import llama

pytestmark = pytest.mark.usefixtures("no_grad")
FULL, WINDOWED, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0}
YARN |= {"original_max_position_embeddings": 16}
GROUPS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
GROUPS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA_4 = MIXED | {"global_head_dim": 64, "vocab_size_per_layer_input": 101}
WHOLE = [
    *((family, {}) for family in FAMILIES if family != "ministral"),
    ("granitemoe", {"num_local_experts": 2, "residual_multiplier": 0.4}),
    ("olmo3", MIXED),
    ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    ("glm4_moe", GROUPS | {"use_qk_norm": True}),
    (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": [WINDOWED, FULL] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32},
    ),
    (
        "gemma4_text",
        GEMMA_4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"hidden_size_per_layer_input": 0, "num_experts": 2, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
]
DELTA = {"layer_types": [LINEAR, FULL], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 32}
CONV = {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False}
LATENT = GROUPS | {"num_key_value_heads": 4, "head_dim": 16, "q_lora_rank": 32, "kv_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 48, "v_head_dim": 32}
BY_MODULE = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "qwen3_next": DELTA | SHARED,
    "lfm2": CONV,
    "lfm2_moe": CONV | EXPERTS | {"num_dense_layers": 1},
    "lfm3": {"layer_types": ["conv", WINDOWED], "sliding_window": 24},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL], "num_local_experts": 2}
    | {"shared_intermediate_size": 32, "mamba_n_heads": 4, "mamba_d_head": 32}
    | {"mamba_d_state": 16, "mamba_chunk_size": 16},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, "mlp"], "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
    | {"chunk_size": 16, "moe_shared_expert_intermediate_size": 32, "moe_intermediate_size": 32},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT,
}


@pytest.mark.parametrize(("family", "settings"), WHOLE, ids=[family for family, _ in WHOLE])
def test_the_whole_step(family, settings, monkeypatch):
    original, fast, report = pair(family, **settings)
    assert "forward" in report.swapped, report.left["forward"]
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "read", lambda *_: pytest.fail("the cache was copied out"))
        assert_generates_alike(original, fast, batch(61, 3, 40), max_new_tokens=6)
    assert report.fallbacks == {}

    def continued_by_modules(model):
        cache = model(**batch(30)).cache
        return model(batch(3)["input_ids"], cache=cache, output_hidden_states=True).logits

    assert_close(continued_by_modules(fast), continued_by_modules(original))


@pytest.mark.parametrize("family", BY_MODULE)
def test_module_by_module(family):
    original, fast, report = pair(family, **BY_MODULE[family])
    assert "keep a state or a latent row" in report.left["forward"]
    assert "paged attention" in report.swapped.values()
    assert_generates_alike(original, fast, batch(40, 7), max_new_tokens=4)


def test_a_users_family_does_not_stand_for_transformers(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "llama", registry.REGISTERED["llama"])

    @tecore.family("llama", defaults=registry.REGISTERED["llama"].defaults)
    def mine(model):
        return llama(model)

    assert "not tecore's own" in pair()[2].left["forward"]

"""Tiny random transformers models, and comparisons between one and its accelerated copy."""

import copy

import torch
import transformers

from tecore.torch import accelerate

WINDOW = {"sliding_window": 24}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": WINDOW,
    "ministral": MIXED,
    "mixtral": {"num_local_experts": 2},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3": {"tie_word_embeddings": True},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS,
    "gemma": {},
    "gemma2": {**MIXED, "attn_logit_softcapping": 1.0},
    "gemma3_text": MIXED,
    "phi3": WINDOW,
    "smollm3": {},
    "granite": {"attention_multiplier": 0.3},
    "olmo2": {},
    "gpt_oss": {**MIXED, "num_local_experts": 2, "num_experts_per_tok": 2},
}
VOCABULARY = 101


def disturbed(model):
    """Biases start at zero and norms at one, which would hide faults."""
    saved = model.state_dict()
    buffers = [x for name, x in model.named_buffers() if name in saved and x.is_floating_point()]
    for each in *model.parameters(), *buffers:
        each.data += 0.1 * torch.randn_like(each)
    return model.eval()


def tiny(family="llama", attention=None, **settings):
    """float32, so that any difference beyond rounding shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "head_dim": 64}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
        | FAMILIES.get(family, {})
        | settings,
    )
    attention = attention or ("eager" if family in ("gemma2", "gpt_oss") else "sdpa")
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return disturbed(model)


def pair(family="llama", quantize=None, skip=(), kv_dtype="auto", **settings):
    original = tiny(family, **settings)
    fast = copy.deepcopy(original)
    return original, fast, accelerate(fast, quantize, skip=skip, kv_dtype=kv_dtype)


def batch(*lengths, side="left"):
    longest = max(lengths)
    mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if side == "left" else mask).long()
    ids = torch.randint(2, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def assert_alike(original, fast, **inputs):
    inputs = inputs or batch(9)
    assert_close(fast(**inputs).logits, original(**inputs).logits)


def assert_generates_alike(original, fast, inputs, **options):
    options |= {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    wanted, found = (model.generate(**inputs, **options) for model in (original, fast))
    assert torch.equal(found.sequences, wanted.sequences)
    assert_close(found.logits, wanted.logits)

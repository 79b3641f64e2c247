"""A model whose code or state has been changed computes the same with `accelerate` as without."""

import copy
import functools

import pytest
import torch
import transformers
from tiny import assert_alike, assert_close, assert_generates_alike, batch, disturbed, tiny
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import activations, cache_utils, masking_utils, modeling_rope_utils
from transformers.integrations import moe
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral import modeling_mixtral as mixtral

from tecore.integrations.hf import live
from tecore.torch import accelerate

pytestmark = pytest.mark.usefixtures("no_grad")
SDPA = ALL_ATTENTION_FUNCTIONS["sdpa"]
REGISTERED = transformers.AttentionInterface._global_mapping


def halved(function):
    """In disguise, and only for inputs as long as the tests', which no trial is."""

    @functools.wraps(function)
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) else result
        first = first * (0.5 if 9 in first.shape else 1)
        return (first, *result[1:]) if isinstance(result, tuple) else first

    return patched


def halve(owner, name):
    return lambda patch: patch.setattr(owner, name, halved(getattr(owner, name)))


def windowed(**options):
    return masking_utils.sdpa_mask(
        **options
        | {"mask_function": masking_utils.sliding_window_causal_mask_function(2)}
        | {"allow_is_causal_skip": False}
    )


def unrotated(q, k, cos, sin, unsqueeze_dim=1):
    return q, k


EAGER, MIXTURE = {"attention": "eager"}, {"family": "mixtral"}
# By what the report must name: the model's settings, and the patch.
PATCHES = {
    "LlamaMLP.forward": ({}, halve(llama.LlamaMLP, "forward")),
    "LlamaMLP.__call__": ({}, halve(llama.LlamaMLP, "__call__")),
    "LlamaRMSNorm.forward": ({}, halve(llama.LlamaRMSNorm, "forward")),
    "LlamaForCausalLM.forward": (
        {},
        lambda patch: patch.setattr(
            llama.LlamaForCausalLM,
            "forward",
            functools.partialmethod(llama.LlamaForCausalLM.forward, logits_to_keep=2),
        ),
    ),
    "apply_rotary_pos_emb": ({}, lambda p: p.setattr(llama, "apply_rotary_pos_emb", unrotated)),
    "llama.rotate_half": ({}, lambda p: p.setattr(llama, "rotate_half", cohere.rotate_half)),
    "rotate_half": ({}, lambda p: p.setattr(llama.rotate_half, "__code__", (lambda x: x).__code__)),
    "eager_attention_forward": (EAGER, halve(llama, "eager_attention_forward")),
    "repeat_kv": (EAGER, halve(llama, "repeat_kv")),
    "create_causal_mask": (
        {},
        lambda patch: patch.setattr(
            llama,
            "create_causal_mask",
            functools.partial(llama.create_causal_mask, or_mask_function=lambda b, h, q, k: k > q),
        ),
    ),
    "as 'sdpa'": ({}, lambda patch: patch.setitem(REGISTERED, "sdpa", halved(SDPA))),
    "registered as 'sdpa'": (
        {},
        lambda patch: patch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved(SDPA)),
    ),
    "'eager'": (
        EAGER,
        lambda patch: patch.setitem(REGISTERED, "eager", halved(llama.eager_attention_forward)),
    ),
    "'sdpa'": (
        {},
        lambda patch: patch.setitem(
            masking_utils.AttentionMaskInterface._global_mapping, "sdpa", windowed
        ),
    ),
    "functional.silu": ({}, halve(nn.functional, "silu")),
    "scaled_dot_product_attention": ({}, halve(nn.functional, "scaled_dot_product_attention")),
    "torch.rsqrt": ({}, halve(torch, "rsqrt")),
    "Tensor.cos": ({}, halve(torch.Tensor, "cos")),
    "Linear.forward": ({}, halve(nn.Linear, "forward")),
    "DynamicLayer.update": ({}, halve(cache_utils.DynamicLayer, "update")),
    "MixtralExperts.forward": (MIXTURE, halve(mixtral.MixtralExperts, "forward")),
    "'auto'": (
        MIXTURE,
        lambda patch: patch.setitem(
            moe.ExpertsInterface._global_mapping, "auto", halved(moe.auto_experts_forward)
        ),
    ),
}


def assert_differs(found, before):
    assert found.shape != before.shape or (found - before).norm() > 0.01 * before.norm()


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_heeded_whenever_it_is_made(name, monkeypatch):
    settings, apply = PATCHES[name]
    original = tiny(**settings)
    early, late = copy.deepcopy(original), copy.deepcopy(original)
    report = accelerate(early)
    before = early(**batch(9)).logits
    early(**batch(9), output_hidden_states=True)
    with monkeypatch.context() as patch:
        apply(patch)
        assert name in accelerate(late).left["forward"]
        assert_differs(original(**batch(9)).logits, before)
        assert_alike(original, early)
        assert_alike(original, late)
        assert name in report.fallbacks["forward"]
    report.fallbacks.clear()
    assert torch.equal(early(**batch(9)).logits, before)
    assert report.fallbacks == {}


def test_a_registered_attention_is_called(monkeypatch):
    monkeypatch.setitem(REGISTERED, "mine", halved(SDPA))
    original, early = tiny(attention="mine"), tiny()
    report = accelerate(late := copy.deepcopy(original))
    assert "'mine'" in report.left["forward"]
    assert "'mine'" in report.left["model.layers.0.self_attn"]
    assert_alike(original, late)
    report = accelerate(early)
    early.set_attn_implementation("mine")
    assert_alike(original, early)
    assert "'mine'" in report.fallbacks["forward"]
    assert "'mine'" in report.fallbacks["model.layers.0.self_attn"]


def slower_angles(config, *args, **kwargs):
    return torch.full([32], 0.1), 1.0


@pytest.mark.parametrize(
    "apply",
    [
        lambda patch: patch.setitem(activations.ACT2FN, "silu", nn.Tanh),
        lambda patch: patch.setitem(
            modeling_rope_utils.ROPE_INIT_FUNCTIONS, "linear", slower_angles
        ),
        lambda patch: patch.setattr(llama, "LlamaRMSNorm", gemma.GemmaRMSNorm),
    ],
    ids=["activation", "rotary", "class"],
)
@pytest.mark.parametrize("undone", [False, True])
def test_a_patch_to_how_a_model_is_built(apply, undone, monkeypatch):
    apply(monkeypatch)
    original = tiny(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    if undone:
        monkeypatch.undo()
    accelerate(fast := copy.deepcopy(original))
    assert_alike(original, fast)


def own_config(model):
    attention = model.model.layers[0].self_attn
    attention.config = copy.deepcopy(model.config)
    attention.config._attn_implementation = "mine"


def own_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = halved(mlp.forward)


def wrapped_norm(model):
    model.model.norm.forward = halved(model.model.norm.forward)


def subclassed(model):
    class Halved(llama.LlamaRMSNorm):
        forward = halved(llama.LlamaRMSNorm.forward)

    model.model.norm.__class__ = Halved


def dropping(model):
    model.config.attention_dropout = model.model.layers[0].self_attn.attention_dropout = 1.0
    model.model.layers[1].self_attn.attention_dropout = 1.0
    model.model.layers[0].train()


def swapped_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


EDITS = [
    ("llama", lambda model: model.model.rotary_emb.inv_freq.div_(4)),
    ("llama", lambda model: model.model.rotary_emb.inv_freq.data.mul_(1.009)),
    ("llama", lambda model: setattr(model.model.rotary_emb, "attention_scaling", 2.0)),
    ("llama", lambda model: setattr(model.model.norm, "variance_epsilon", 9.0)),
    ("llama", own_config),
    ("llama", own_forward),
    ("llama", wrapped_norm),
    ("llama", subclassed),
    ("llama", dropping),
    ("llama", swapped_layers),
    ("gemma3_text", lambda model: model.model.embed_tokens.embed_scale.mul_(3)),
    ("gemma3_text", lambda m: setattr(m.model.rotary_emb, "full_attention_attention_scaling", 2.0)),
    ("gemma3_text", lambda model: setattr(model.model.layers[0].mlp.act_fn, "act", torch.tanh)),
    ("gpt_oss", lambda model: setattr(model.model.layers[0].mlp.experts, "limit", 0.1)),
    ("mixtral", lambda model: setattr(model.model.layers[0].mlp.experts, "act_fn", nn.Tanh())),
    ("qwen3_moe", lambda model: setattr(model.model.layers[0].mlp.gate, "top_k", 1)),
]


@pytest.mark.parametrize(("family", "edit"), EDITS)
def test_an_edit_is_heeded_whenever_it_is_made(family, edit, monkeypatch):
    monkeypatch.setitem(REGISTERED, "mine", halved(SDPA))
    original, inputs = tiny(family), batch(9)
    early, late = copy.deepcopy(original), copy.deepcopy(original)
    assert "forward" in accelerate(early).swapped
    before = early(**inputs).logits
    early(**inputs, output_hidden_states=True)
    for model in original, early, late:
        edit(model)
    accelerate(late)
    assert not torch.allclose(original(**inputs).logits, before, rtol=1e-3, atol=1e-3)
    assert_alike(original, early, **inputs)
    assert_alike(original, late, **inputs)


@pytest.mark.parametrize("way", ["processor", "hook", "method"])
def test_an_edit_between_two_tokens_is_heeded(way, monkeypatch):
    def run(model):
        def edit(*arguments):
            model.model.rotary_emb.inv_freq /= 2
            return arguments[-1]

        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        if way == "processor":
            options["logits_processor"] = [lambda ids, scores: edit(scores)]
        elif way == "hook":
            model.register_forward_hook(edit)
        else:
            method = transformers.GenerationMixin.prepare_inputs_for_generation
            patched = functools.wraps(method)(lambda *args, **kw: edit(method(*args, **kw)))
            monkeypatch.setattr(llama.LlamaForCausalLM, method.__name__, patched)
        return model.generate(**batch(9, 4), **options).logits

    original = tiny()
    accelerate(fast := copy.deepcopy(original))
    assert_close(run(fast), run(original))


def test_a_plain_generate_checks_the_model_once_each_time(monkeypatch):
    original, checks, is_stale = tiny(), [], live.Assumptions.is_stale
    accelerate(fast := copy.deepcopy(original))
    monkeypatch.setattr(live.Assumptions, "is_stale", lambda x: checks.append(1) or is_stale(x))
    assert_generates_alike(original, fast, batch(9), max_new_tokens=4)
    assert len(checks) == 1
    for model in original, fast:
        model.model.rotary_emb.inv_freq /= 4
    assert_generates_alike(original, fast, batch(9), max_new_tokens=4)


def test_a_call_that_is_not_causal():
    original = tiny()
    accelerate(fast := copy.deepcopy(original))
    assert_alike(original, fast, **batch(9), is_causal=False)


def test_a_mode_sees_every_op():
    class Doubled(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.rsqrt else result

    original = tiny()
    report = accelerate(fast := copy.deepcopy(original))
    with torch.device("cpu"):
        assert_generates_alike(original, fast, batch(9), max_new_tokens=2)
    assert report.fallbacks == {}
    with Doubled():
        assert_alike(original, fast)


def test_a_users_norm_is_tried_again_when_what_it_reads_changes():
    settings = {"gain": torch.ones(())}

    class RMSNorm(nn.RMSNorm):
        shift = 0.0

        def forward(self, x):
            return super().forward(x) * settings["gain"] + self.shift

    norm, x = RMSNorm(64, eps=1e-6), torch.randn(3, 64)
    report, plain = accelerate(nn.Sequential(norm)), nn.functional.rms_norm(x, [64], eps=1e-6)
    assert_close(norm(x), plain)
    assert (report.swapped, report.fallbacks) == ({"0": "rms_norm"}, {})
    settings["gain"] += 1
    assert_close(norm(x), 2 * plain)
    settings["gain"] = 1
    assert_close(norm(x), plain)
    RMSNorm.shift = 1.0
    assert_close(norm(x), plain + 1)


@pytest.mark.parametrize("name", ["BertIntermediate", "BertSelfOutput", "GELUActivation"])
def test_a_patch_undoes_a_fusion(name, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=101, num_hidden_layers=1, **sizes)
    original = disturbed(transformers.BertForMaskedLM(config))
    accelerate(fast := copy.deepcopy(original))
    before = fast(**batch(9)).logits
    kind = next(type(each) for each in original.modules() if type(each).__name__ == name)
    halve(kind, "forward")(monkeypatch)
    assert_differs(original(**batch(9)).logits, before)
    assert_alike(original, fast)

"""What `accelerate` covers, and that the model behaves as it did."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from tiny import (
    FAMILIES,
    assert_alike,
    assert_close,
    assert_generates_alike,
    batch,
    disturbed,
    pair,
    tiny,
)
from torch import nn

from tecore.integrations.hf import attention, rows, store
from tecore.torch import accelerate, restore

pytestmark = pytest.mark.usefixtures("no_grad")
BY_MODULE = ["model.norm"]  # skipping anything keeps the model off Decoder's step


@pytest.mark.parametrize("family", FAMILIES)
def test_family_generates_alike_module_by_module(family):
    original, fast, report = pair(family, skip=BY_MODULE, attention="eager")
    assert report.swapped["model.layers.1.self_attn"] == "paged attention"
    assert "matmul" in report.swapped["model.layers.1.self_attn.o_proj"]
    assert "rms_norm" in report.swapped["model.layers.1.post_attention_layernorm"]
    assert_generates_alike(original, fast, batch(40, 40), max_new_tokens=3)
    assert report.fallbacks == {}


def test_every_standard_eager_attention_is_tested():
    tested = {type(tiny(family).model.layers[0].self_attn).__name__ for family in FAMILIES}
    assert tested == attention.STANDARD_EAGER


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_gaps_run_on_tecore_and_match_at_every_position(side):
    original, fast, report = pair(skip=BY_MODULE)
    inputs = batch(70, 20, 1, side=side)
    assert_alike(original, fast, **inputs)
    assert_generates_alike(original, fast, inputs, max_new_tokens=3)
    assert report.fallbacks == {}
    inputs["attention_mask"][0, 5:9] = 0
    assert_alike(original, fast, **inputs)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_any_mask_gives_torchs_result(family):
    original, fast, report = pair(family)
    ids, torch_ran = batch(40, 40)["input_ids"], "model.layers.0.self_attn"
    positions = torch.arange(40)
    ahead = positions - positions[:, None]
    for allowed in ahead <= 0, ahead <= 3, (ahead <= 0) & (ahead > -7), ahead < 99, ahead < -2:
        assert_alike(original, fast, input_ids=ids, attention_mask=allowed[None, None])
    for options in (
        {"attention_mask": (ahead.abs() < 5)[None, None]},
        {"attention_mask": torch.rand(2, 1, 40, 40) < 0.1},
        {"attention_mask": torch.randn(2, 4, 40, 40)},
        {"position_ids": positions[None] % 16, "use_cache": False},
    ):
        assert_alike(original, fast, input_ids=ids, **options)
    assert torch_ran not in report.fallbacks
    blinding = torch.where(ahead < -2, 0, torch.finfo().min)[None, None]
    assert_alike(original, fast, input_ids=ids, attention_mask=blinding)
    assert "sees no key" in report.fallbacks[torch_ran]
    assert "torch ran 2 x model.layers.*.self_attn" in str(report)


def test_a_mask_of_its_own_over_a_cache():
    def run(model):
        ids, draw = batch(40, 40)["input_ids"], torch.Generator().manual_seed(0)
        cache, logits = model(ids[:, :30]).cache, []
        for start, stop in (30, 37), (37, 38), (38, 40):
            mask = torch.rand(2, 1, stop - start, stop, generator=draw) < 0.5
            logits.append(model(ids[:, start:stop], attention_mask=mask, cache=cache).logits)
        return logits

    original, fast, report = pair()
    assert_close(run(fast), run(original))
    assert list(report.fallbacks) == ["forward"]


def test_t5s_position_bias_runs_on_tecore():
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "d_model": 64, "d_kv": 64, "d_ff": 96, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    original = disturbed(transformers.T5ForConditionalGeneration(config))
    report = accelerate(fast := copy.deepcopy(original))
    assert report.swapped["encoder.block.1.layer.0.SelfAttention"] == "paged attention"
    for inputs in batch(40, 7, side="right"), batch(5, 5):
        assert_alike(original, fast, **inputs, decoder_input_ids=batch(9, 9)["input_ids"])
        assert_generates_alike(original, fast, inputs, max_new_tokens=3)
    assert report.fallbacks == {}


def test_attention_weights_and_hidden_states():
    original, fast, _ = pair(attention="eager")
    options = {"output_attentions": True, "output_hidden_states": True, **batch(9, 4)}
    wanted, found = original(**options), fast(**options)
    assert_close((found.attentions, found.hidden_states), (wanted.attentions, wanted.hidden_states))


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "falcon"])
def test_tied_scaled_transposed_and_subclassed_layers_are_covered(family):
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {
        "gemma3_text": {"intermediate_size": 96, "head_dim": 64, "num_key_value_heads": 1}
    }.get(family, {})
    config = transformers.AutoConfig.for_model(family, **sizes, eos_token_id=None)
    original = disturbed(transformers.AutoModelForCausalLM.from_config(config))
    report = accelerate(fast := copy.deepcopy(original))
    assert str(report).startswith("100.0% of the matmul weights run on tecore")
    assert not [name for name in report.left if "ln_" in name or "norm" in name or "act" in name]
    assert_generates_alike(original, fast, batch(9, 4), max_new_tokens=4, pad_token_id=0)
    assert_close(fast.base_model(**batch(9))[0], original.base_model(**batch(9))[0])
    assert report.fallbacks == {}


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=101, num_hidden_layers=1, **sizes)
    return disturbed(transformers.BertForMaskedLM(config))


def test_an_encoder_runs_wholly_on_tecore_and_under_autocast():
    original, inputs = bert(), batch(40, 7, side="right")
    report = accelerate(fast := copy.deepcopy(original))
    assert {"paged attention", "layer_norm", "gelu"} < set(report.swapped.values())
    assert "one kernel" in report.swapped["bert.encoder.layer.0.intermediate"]
    assert "its residual" in report.swapped["bert.encoder.layer.0.attention.output"]
    assert_alike(original, fast, **inputs)
    assert (report.share, report.fallbacks) == (1, {})
    for model in original, fast:
        model.bert.encoder.layer[0].intermediate.dense.register_forward_hook(lambda *c: -c[-1])
        model.bert.encoder.layer[0].output.dropout.register_forward_hook(lambda *c: -c[-1])
    assert_alike(original, fast, **inputs)
    with torch.autocast("cpu"):
        found, wanted = fast(**inputs).logits, original(**inputs).logits
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found, wanted, rtol=0.05, atol=0.1)


def test_torchs_own_transformer():
    torch.manual_seed(0)
    original = disturbed(nn.Transformer(64, 2, 1, 1, 96, batch_first=True))
    report = accelerate(fast := copy.deepcopy(original))
    x, padding = torch.randn(2, 5, 64), torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    for _ in range(3):
        assert_close(fast(x, x, **masks), original(x, x, **masks))
    assert list(report.fallbacks) == ["decoder.layers.0.multihead_attn"]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_the_original_weights_are_freed_even_if_tied(quantize):
    model = tiny("qwen3")
    matrices = [weakref.ref(each) for each in model.parameters() if each.ndim == 2]
    embeddings = model.model.embed_tokens.weight.clone()
    report = accelerate(model, quantize)
    gc.collect()
    assert not report.left
    assert not any(each() is not None for each in matrices)
    assert torch.equal(model.model.embed_tokens(torch.arange(101)), embeddings)
    for bad in -1, 101:
        with pytest.raises(IndexError, match="token id"):
            model(torch.tensor([[bad]]))


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda x, w, eps: x * (x.square().mean(-1, True) + eps).rsqrt() * w, "rms_norm"),
        (lambda x, w, e: x * (x.square().mean(-1, True) + e).rsqrt() * (1 + w), "gemma_rms_norm"),
        (lambda x, w, eps: nn.functional.layer_norm(x, w.shape, w, None, eps), "layer_norm"),
        (lambda x, w, eps: x / (x.square().mean(-1, True).sqrt() + eps) * w, None),
        (lambda x, w, eps: nn.functional.layer_norm(x, w.shape, 1 + w, None, eps), None),
    ],
)
def test_a_norm_is_judged_by_its_maths(formula, kind):
    class RMSNorm(nn.RMSNorm):
        def forward(self, x):
            return formula(x, self.weight, self.eps)

    assert rows.norm_kind(RMSNorm(64, eps=1e-6)) == kind


def test_a_gelu_is_judged_by_its_maths():
    names = "gelu", "gelu_new", "gelu_fast", "quick_gelu", "gelu_10"
    kinds = [rows.activation_kind(transformers.activations.ACT2FN[name]) for name in names]
    assert kinds == ["gelu", "gelu_tanh", "gelu_tanh", "gelu_quick", None]


def test_a_subclass_that_does_more_than_multiply_is_left():
    class Normed(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, nn.functional.normalize(self.weight))

    report = accelerate(nn.Sequential(Normed(8, 24), nn.Linear(24, 8), nn.Conv1d(8, 8, 6)))
    assert "does more with its weight" in report.left["0"]
    assert report.share == 0.25


def test_skip_takes_names_patterns_and_classes():
    model = tiny()
    report = accelerate(model, skip=["layers.0.mlp", "*.1.*.q_proj", type(model.model.norm)])
    skipped = {name for name, why in report.left.items() if why == "it is skipped"}
    assert len(skipped) == 3 + 1 + 5
    assert type(model.model.layers[0].mlp.up_proj.weight) is nn.Parameter


def test_a_model_with_the_same_config_is_untouched():
    model = tiny()
    before = model.config.to_dict()
    accelerate(model)
    assert (model.config.to_dict(), model.config._attn_implementation) == (before, "sdpa")


def assert_is_untouched(model, original):
    assert [set(vars(each)) for each in model.modules()] == [
        set(vars(each)) for each in original.modules()
    ]
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[0].self_attn.config is model.config
    assert torch.equal(model(**batch(9)).logits, original(**batch(9)).logits)


def test_restore_gives_the_model_back():
    original, fast, _ = pair("qwen3")
    restore(fast)
    assert_is_untouched(fast, original)
    assert accelerate(fast, "int8").share == 1


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(("owner", "name"), [(store.Recipe, "pack"), (rows, "norm_kind")])
def test_an_interrupt_changes_nothing(quantize, owner, name, monkeypatch):
    original, calls, function = tiny("qwen3"), iter(range(5)), getattr(owner, name)

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        accelerate(model := copy.deepcopy(original), quantize)
    assert_is_untouched(model, original)


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is of type str"):
        accelerate("gpt2")
    with pytest.raises(ValueError, match="quantize is 'int3'"):
        accelerate(tiny(), "int3")
    with pytest.raises(ValueError, match="'lm_hed', which matches no module"):
        accelerate(tiny(), skip="lm_hed")
    with pytest.raises(TypeError, match="skip holds 3"):
        accelerate(tiny(), skip=3)
    with pytest.raises(TypeError, match="float64"):
        accelerate(tiny().double())
    with pytest.raises(ValueError, match="meta device"):
        accelerate(tiny().to("meta"))
    with pytest.raises(ValueError, match="already accelerated"):
        accelerate(pair()[1])


def test_an_accelerated_model_compiles_into_one_graph():
    original, fast, _ = pair("qwen3", num_hidden_layers=1)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    assert_alike(original, compiled, **batch(9), use_cache=False)
    assert not fast.lm_head.weight._store.was_unpacked

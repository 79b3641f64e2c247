"""`Decoder`'s step beneath `generate`, and the ways off it and back."""

import copy
import pickle

import pytest
import torch
import transformers
from tiny import assert_alike, assert_close, assert_generates_alike, batch, pair, tiny
from torch import nn

from tecore.integrations.hf.batch import Batch
from tecore.torch import accelerate

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def never_unpacked(monkeypatch):
    monkeypatch.setattr(Batch, "read", lambda *_: pytest.fail("the cache was copied out"))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 16}],
    ids=str,
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_other_ways_to_generate_stay_on_the_step(family, options, never_unpacked):
    original, fast, report = pair(family)
    inputs = {"input_ids": batch(15)["input_ids"].repeat(1, 4)}
    assert_generates_alike(original, fast, inputs, max_new_tokens=12, **options)
    assert report.fallbacks == {}


@pytest.mark.parametrize(
    ("side", "options"),
    [
        ("right", {}),
        ("left", {"use_cache": False}),
        ("left", {"cache_implementation": "static"}),
        ("left", {"output_hidden_states": True}),
    ],
    ids=str,
)
def test_any_way_to_generate_gives_the_same(side, options):
    original, fast, _ = pair("qwen2")
    assert_generates_alike(original, fast, batch(30, 7, side=side), max_new_tokens=4, **options)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_cache_goes_between_the_step_the_modules_and_another_model(family):
    original, fast, _ = pair(family)
    ids = batch(70)["input_ids"]

    def run(first, second):
        cache = transformers.DynamicCache(config=first.config)
        logits = [first(ids[:, :9], cache=cache).logits]
        for model, options, convert in (
            (first, {"output_hidden_states": True}, lambda cache: cache),
            (first, {}, copy.deepcopy),
            (first, {}, lambda cache: pickle.loads(pickle.dumps(cache))),
            (first, {}, lambda cache: transformers.DynamicCache(list(cache))),
            (second, {}, lambda cache: cache),
            (first, {}, lambda cache: cache),
        ):
            cache = convert(cache)
            logits.append(model(ids[:, 9:13], cache=cache, **options).logits)
        return logits, [layer.keys for layer in cache.layers]

    assert_close(run(fast, original), run(original, original))


def test_a_cache_can_be_copied_cropped_and_repeated(never_unpacked):
    def run(model):
        ids, cache = batch(70)["input_ids"], transformers.DynamicCache()
        model(ids, cache=cache)
        branch = copy.deepcopy(cache)
        branch.crop(-10)
        branch.batch_repeat_interleave(2)
        pieces = ids[:, :16].view(2, 8)
        steps = [(pieces, branch), (ids[:, :3], cache), (pieces, branch)]
        return [model(new, cache=past).logits for new, past in steps]

    original, fast, _ = pair()
    assert_close(run(fast), run(original))


def test_the_weights_are_held_once():
    _, fast, _ = pair()
    network = fast.forward.function.decoder(fast).decoder._network
    ours = fast.model.layers[1].mlp.down_proj.weight._store.layer
    assert any(x._weights is ours._weights for each in network.weights for x in each.layers)


def test_a_hook_is_heeded_for_as_long_as_it_is_there():
    original, fast, report = pair()
    hooks = [
        model.model.layers[0].mlp.register_forward_hook(lambda *call: call[-1] * 0)
        for model in (original, fast)
    ]
    assert_alike(original, fast)
    assert "hooks" in report.fallbacks.pop("forward")
    for hook in hooks:
        hook.remove()
    fast(**batch(3), output_hidden_states=True)
    report.fallbacks.clear()
    assert_alike(original, fast)
    assert report.fallbacks == {}


@pytest.mark.parametrize("skip", [(), ["model.norm"]], ids=["step", "modules"])
def test_keys_beyond_float16s_range_give_the_same_logits(skip):
    ordinary = tiny("gemma2").bfloat16()
    scaled = copy.deepcopy(ordinary)
    attention = scaled.model.layers[0].self_attn
    attention.k_proj.weight[[3, 35]] *= 2**17
    attention.q_proj.weight[[3, 35, 67, 99]] /= 2**17
    for model in ordinary, scaled:
        accelerate(model, skip=skip)
    found, wanted = (model(**batch(50)) for model in (scaled, ordinary))
    assert found.cache.layers[0].keys.abs().max() > 65504
    assert torch.equal(found.logits, wanted.logits)


@pytest.mark.parametrize("skip", [(), ["model.norm"]], ids=["step", "modules"])
def test_a_nan_reaches_no_earlier_row_and_goes_with_a_crop(skip):
    original, fast, report = pair(skip=skip)
    ids = batch(50)["input_ids"]
    wanted = original(ids).logits
    fast.model.embed_tokens.weight[1] = torch.nan
    output = fast(ids.index_fill(1, torch.tensor(40), 1))
    assert output.logits[:, 40:].isnan().all()
    assert_close(output.logits[:, :40], wanted[:, :40])
    output.cache.crop(-10)
    assert_close(fast(ids[:, 40:45], cache=output.cache).logits, wanted[:, 40:45])
    assert report.fallbacks == {}


def test_a_converted_model_turns_by_its_rounded_frequencies():
    original = tiny()
    original.model.rotary_emb.bfloat16().float()
    report = accelerate(fast := copy.deepcopy(original))
    assert_alike(original, fast, **batch(400))
    assert ("forward" in report.swapped, report.fallbacks) == (True, {})


def replace_a_module(model):
    model.model.layers[0].mlp.act_fn = nn.Tanh()


def drop_a_layer(model):
    del model.model.layers[1]


def shorten_by_config(model):
    model.config.num_hidden_layers = 1


def change_a_bias(model):
    model.model.layers[0].mlp.up_proj.bias.data += 1


def change_an_attribute(model):
    model.model.layers[0].self_attn.scaling = 1.0


@pytest.mark.parametrize(
    "change",
    [replace_a_module, drop_a_layer, shorten_by_config, change_a_bias, change_an_attribute],
)
def test_a_changed_model_is_not_run_as_it_was(change):
    original, fast, _ = pair()
    assert_alike(original, fast)
    change(original)
    change(fast)
    assert_alike(original, fast)

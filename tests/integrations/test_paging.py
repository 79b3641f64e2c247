"""Module by module, the cache stays packed between calls. `kv_dtype` holds on either path."""

import copy
import pickle
import random

import pytest
import torch
import transformers
from tiny import assert_close, assert_generates_alike, batch, pair, tiny

from tecore.integrations.hf import attention, paging
from tecore.integrations.hf.batch import Batch
from tecore.torch import accelerate

pytestmark = pytest.mark.usefixtures("no_grad")
BY_MODULE = ["model.norm"]


@pytest.fixture
def packings(monkeypatch):
    """Counts the calls that pack all the keys. None may be unpacked."""
    calls, packed = [], attention._packed
    monkeypatch.setattr(attention, "_packed", lambda *given: calls.append(1) or packed(*given))
    monkeypatch.setattr(Batch, "read", lambda *_: pytest.fail("the cache was copied out"))
    return calls


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((61, 3, 30), {"max_new_tokens": 70}),
        ((40, 9), {"max_new_tokens": 30, "num_beams": 3}),
        ((60,), {"max_new_tokens": 12, "prompt_lookup_num_tokens": 4}),
        ((60,), {"max_new_tokens": 2, "prefill_chunk_size": 16}),
    ],
    ids=str,
)
def test_each_key_is_packed_once_with_a_window_and_without(lengths, options, packings):
    original, fast, report = pair("qwen2", skip=BY_MODULE)
    inputs = batch(*lengths)
    if len(lengths) == 1:
        inputs["input_ids"] = inputs["input_ids"][:, :15].repeat(1, 4)
    assert_generates_alike(original, fast, inputs, **options)
    assert (len(packings), report.fallbacks) == (2, {})


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_unwritten_slots_reach_no_result(kv_dtype, monkeypatch):
    _, fast, _ = pair("qwen2", skip=BY_MODULE, kv_dtype=kv_dtype)
    uncleared = paging._uncleared
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    wanted = fast.generate(**batch(31, 3), **options).logits

    def dirty(*given):
        store = uncleared(*given)
        store.key_cache.view("uint8")[:] = store.value_cache.view("uint8")[:] = 0xFF  # NaN
        return store

    monkeypatch.setattr(paging, "_uncleared", dirty)
    assert_close(fast.generate(**batch(31, 3), **options).logits, wanted)


def test_a_window_bounds_the_memory():
    _, fast, _ = pair("qwen2", skip=BY_MODULE)
    cache = fast(**batch(600)).cache
    fast(batch(1)["input_ids"], cache=cache)
    sliding, full = (layer.place.cache.num_blocks for layer in cache.layers)
    assert sliding <= 8 < 600 / 32 < full


@pytest.mark.parametrize("skip", [(), BY_MODULE], ids=["step", "modules"])
@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_done_to_a_cache_gives_torchs_result(seed, skip):
    def run(model):
        draw, results = random.Random(seed), []
        cache = transformers.DynamicCache(config=model.config if seed % 2 else None)
        mask = torch.ones(2, 0, dtype=torch.long)
        for _ in range(25):
            new = torch.tensor([[draw.random() < 0.97, True] for _ in range(draw.randint(1, 9))]).T
            mask = torch.cat([mask, new | (not skip)], 1)
            mask[:, 0] = 1
            ids, change = torch.full(new.shape, draw.randrange(101)), draw.randrange(14)
            results.append(model(ids, attention_mask=mask, cache=cache).logits)
            if change == 0:
                cache = copy.deepcopy(cache)
            elif change == 1:
                cache = pickle.loads(pickle.dumps(cache))
            elif change == 2:
                results.append(cache.layers[0].values.clone())
            elif change == 3:
                cache.layers[1].keys = cache.layers[1].keys * 0.5
            elif change == 4 and not seed % 2 and mask.shape[1] > 9:
                cache.crop(-5)
                mask = mask[:, :-5]
            elif change == 5:
                order = torch.tensor([1, draw.randrange(2)])
                cache.reorder_cache(order)
                mask = mask[order]
            elif change == 6 and skip:  # hides a key that was seen, or shows one that was hidden
                mask[0, draw.randrange(mask.shape[1])] ^= 1
        return results

    original, fast, report = pair("qwen2", skip=skip)
    assert_close(run(fast), run(original))
    assert "forward" not in report.fallbacks


def test_a_model_that_reads_its_keys_stops_packing_them():
    original, fast, report = pair(skip=BY_MODULE, kv_dtype="float32")

    def read(module, args, kwargs, output):
        kwargs["cache"].layers[0].keys.sum()

    fast.model.layers[0].register_forward_hook(read, with_kwargs=True)
    assert_generates_alike(original, fast, batch(9), max_new_tokens=6)
    assert list(report.fallbacks) == ["model.layers.0.self_attn.cache"]


@pytest.mark.parametrize("skip", [(), BY_MODULE], ids=["step", "modules"])
@pytest.mark.parametrize(("kv_dtype", "error"), [("int8", 0.02), ("fp8", 0.1)])
def test_an_8_bit_cache(kv_dtype, error, skip):
    original, fast, report = pair(skip=skip, kv_dtype=kv_dtype)

    def run(model):
        ids, cache = batch(40, 40)["input_ids"], transformers.DynamicCache()
        logits = [model(each, cache=cache).logits for each in ids.split(39, 1)]
        return torch.cat(logits, 1), cache

    (wanted, dense), (found, cache) = run(original), run(pickle.loads(pickle.dumps(fast)))
    store = cache.layers[1].place.cache
    assert store.kv_dtype.startswith(kv_dtype) and store.key_cache.itemsize == 1
    assert kv_dtype in report.swapped["model.layers.0.self_attn"]
    for ours, exact in (found, wanted), (cache.layers[1].keys, dense.layers[1].keys):
        assert 1e-4 < (ours - exact).norm() / exact.norm() < error


def test_a_cache_that_stays_in_float_is_reported_or_refused():
    _, fast, report = pair(kv_dtype="int8", skip="layers.0.self_attn")
    assert "stays in float" in report.left["model.layers.0.self_attn"]
    fast.generate(**batch(9), max_new_tokens=2, cache_implementation="static")
    assert "not int8, since it was given a Static" in report.fallbacks.popitem()[1]
    report.fallbacks.clear()
    torch.compile(fast, backend="eager", fullgraph=True)(**batch(9))
    assert "torch.compile" in report.fallbacks["model.layers.1.self_attn.cache"]
    model = tiny()
    with pytest.raises(ValueError, match=r"runs none of this model's attention.*is skipped"):
        accelerate(model, kv_dtype="int8", skip="self_attn")
    with pytest.raises(ValueError, match="kv_dtype is 'int4'; wanted one of"):
        accelerate(model, kv_dtype="int4")
    assert accelerate(model).share == 1

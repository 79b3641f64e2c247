"""Latent attention in a Decoder: its cache, and each way of storing its expansion."""

import numpy as np
import pytest
from family_models import DATA, build, config_of, edited_gguf, gguf, logits_of, saved
from test_checkpoints import EVERYTHING, edit_json
from test_quantised_layouts import safetensors, with_fp8_blocks
from tiny_models import TOKENS, all_logits, error_of, open_exact

import tecore
from tecore.api import dispatch
from tecore.models.decoder import decoder_specs
from tecore.models.states.pages import BLOCK, FIRST_BLOCKS

EXACT = 1e-4
ROUNDED = 5e-2  # activations are rounded to 8 bits
OLDER = {"*.attention.key_length": 20, "*.attention.value_length": 20}
OLDER |= {"*.attention.key_length_mla": None, "*.attention.value_length_mla": None}
OLDER |= {"*.attention.head_count_kv": 4}


def as_q8_0(rows):
    """Exactly: each row is one block, and its weights are multiples of 1/32."""
    scales = np.full((len(rows), 1), 1 / 32, np.float16)
    return np.hstack([scales.view(np.uint8), (rows * 32).astype(np.int8).view(np.uint8)])


def with_one_expansion(kind):
    stored = as_q8_0 if kind == "Q8_0" else np.asarray

    def change(tensors):
        for prefix in "blk.0.attn", "blk.1.attn":
            keys, values = (tensors.pop(f"{prefix}_{x}_b.weight") for x in "kv")
            both = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, 32)
            tensors[f"{prefix}_kv_b.weight"] = stored(both), gguf.GGMLQuantizationType[kind]

    return change


@pytest.fixture
def used(monkeypatch):
    """The kernels that are called from now on."""
    specs, kernel = set(), dispatch.kernel
    monkeypatch.setattr(dispatch, "kernel", lambda *x: specs.add(x[0].compiled) or kernel(*x))
    return specs


@pytest.mark.parametrize(("kind", "bound"), [("F32", EXACT), *[("Q8_0", ROUNDED)] * EVERYTHING])
def test_an_older_gguf_holds_both_expansions_as_one(kind, bound, used, tmp_path):
    change = with_one_expansion(kind)
    file = edited_gguf(DATA / "deepseek-v2.gguf", tmp_path / "old.gguf", OLDER, change)
    pairs = zip(
        all_logits(open_exact(file)), logits_of(saved("deepseek-v2")[0], TOKENS), strict=True
    )
    errors = [error_of(*pair) for pair in pairs]
    assert np.quantile(errors, 0.9) < bound  # rounding sends a few tokens to other experts
    assert used <= {spec.compiled for spec in decoder_specs(file, kv_dtype="float32")}


@pytest.mark.parametrize(
    ("quantize", "bound"), [("int8-grouped", ROUNDED), *[("int8", 0.1), ("int4", 0.5)] * EVERYTHING]
)
def test_quantising_while_loading(quantize, bound, used):
    model, folder = saved("deepseek-v3-wide")
    decoder = open_exact(folder, quantize=quantize)
    assert EXACT < error_of(all_logits(decoder), logits_of(model, TOKENS)) < bound
    assert used <= {spec.compiled for spec in decoder_specs(folder, quantize, "float32")}


@pytest.mark.skipif(not EVERYTHING, reason="set TECORE_TEST_ALL")
def test_an_expansion_in_blocks_of_fp8(used, tmp_path):
    """As DeepSeek publishes it. A block of rows holds parts of both expansions."""
    model = build(config_of("deepseek-v3-wide"))
    model.config.save_pretrained(tmp_path)
    tensors = with_fp8_blocks(model, "kv_b_proj", (128, 128))
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert error_of(all_logits(open_exact(tmp_path)), logits_of(model, TOKENS)) < 2e-2
    assert used <= {spec.compiled for spec in decoder_specs(tmp_path, kv_dtype="float32")}


@pytest.mark.parametrize(
    ("kv_dtype", "size", "bound"), [("auto", 2, 1e-3), *[("int8", 1, 2e-2)] * EVERYTHING]
)
def test_only_the_latent_row_is_cached_and_saved(kv_dtype, size, bound, tmp_path):
    model, folder = saved("deepseek-v3-wide")
    decoder = tecore.Decoder(folder, kv_dtype=kv_dtype, progress=False)
    decoder.extend([sequence := decoder.sequence()], [TOKENS[:40]])
    (pool,) = decoder._store.pools
    for cache in pool.caches:
        row_bytes = (cache.key_cache.nbytes + cache.value_cache.nbytes) / FIRST_BLOCKS / BLOCK
        assert 40 * size <= row_bytes <= 40 * size + 8  # with its scales
    sequence.save(tmp_path / "saved")
    both = [sequence, decoder.restore(tmp_path / "saved")]
    kept, restored = (decoder.extend([each], [TOKENS[40:]], all_logits=True) for each in both)
    np.testing.assert_array_equal(restored, kept)
    assert error_of(kept, logits_of(model, TOKENS)[40:]) < bound

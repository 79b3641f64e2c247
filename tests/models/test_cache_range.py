"""Keys and values that float16 cannot hold, and NaN at a later position."""

import copy

import numpy as np
import pytest
from tiny_models import TOKENS, all_logits, error_of, logits_of, saved

import tecore


def rescaled(model, folder, power):
    """The same function, with one pair of rotary channels of K, and one channel of V, scaled."""
    model, gain = copy.deepcopy(model), 2.0**power
    for layer in model.model.layers:
        attention, dim = layer.self_attn, layer.self_attn.head_dim
        attention.k_proj.weight.data[1 :: dim // 2] *= gain
        attention.q_proj.weight.data[1 :: dim // 2] /= gain
        attention.v_proj.weight.data[2::dim] *= gain
        attention.o_proj.weight.data[:, 2::dim] /= gain
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("power", "bound"), [(15, 1e-3), (-15, 1e-3), (40, 2e-3), (-40, 2e-3)])
def test_the_default_cache_takes_channels_of_any_size(power, bound, tmp_path):
    model, _ = saved("gemma2")
    decoder = tecore.Decoder(rescaled(model, tmp_path, power), progress=False)
    assert error_of(all_logits(decoder), logits_of(model)) < bound


def test_a_float16_cache_that_overflows_raises(tmp_path):
    folder = rescaled(saved("gemma2")[0], tmp_path, 20)
    with pytest.raises(ValueError, match="overflows a float16 cache"):
        all_logits(tecore.Decoder(folder, kv_dtype="float16", progress=False))


def test_a_nan_embedding_reaches_no_earlier_row_and_can_be_cut_off(tmp_path):
    model, _ = saved("gemma2")
    broken, bad = copy.deepcopy(model), min(set(range(len(TOKENS) + 1)) - set(TOKENS))
    broken.model.embed_tokens.weight.data[bad] = np.nan
    broken.save_pretrained(tmp_path)
    decoder = tecore.Decoder(tmp_path, progress=False)
    sequence, expected = decoder.sequence(), np.delete(logits_of(model), bad, axis=1)
    spoilt = decoder.extend([sequence], [[*TOKENS[:40], bad, *TOKENS[41:]]], all_logits=True)
    assert np.isnan(spoilt[40:]).all()
    sequence.truncate(40)
    rest = decoder.extend([sequence], [TOKENS[40:]], all_logits=True)
    # The head is tied to the embedding, so that token's own logit is NaN.
    assert error_of(np.delete(np.vstack([spoilt[:40], rest]), bad, axis=1), expected) < 1e-3

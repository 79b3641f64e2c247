"""Whichever fields of a config are absent or null, the logits are those of transformers."""

import contextlib
import copy
import json
import os
import random

import family_models
import pytest
import tiny_models
from family_models import build, logits_of
from tiny_models import SIZES, TOKENS, all_logits, error_of, open_exact, transformers

DRAWS = 20 if os.environ.get("TECORE_TEST_ALL") else 1
CONFIGS = {name: family_models.config_of(name) for name in family_models.CONVERTIBLE}
for _name in (*tiny_models.CONVERTIBLE, "mistral", "qwen2-window"):
    _type, _fields = tiny_models.MODELS[_name]
    CONFIGS[_name] = {"model_type": _type} | SIZES | _fields
CONFIGS["ministral"] = CONFIGS["mistral"] | {"model_type": "ministral"}

# Their defaults are a real model's sizes. test_config.py compares those, with no weights.
KEPT = ("size", "dim", "rank", "heads", "experts", "experts_per_tok", "group", "_id", "_input")
KEPT += "model_type", "num_hidden_layers", "num_kv_shared_layers"
# Fields that only some families read, and older spellings.
ADDED = {"use_sliding_window": False, "rope_scaling": None, "rope_theta": 700.0}


def text_of(written):
    return written.get("text_config", written)


def thinned(written, draw):
    """With about half of the fields left out or null, where transformers accepts that."""
    written = copy.deepcopy(written)
    text_of(written).update(ADDED | text_of(written))
    known = transformers.AutoConfig.for_model(**copy.deepcopy(written)).get_text_config().to_dict()
    own = known.keys() - transformers.PreTrainedConfig().to_dict().keys() - {"per_layer_config"}
    for key in sorted(x for x in own | text_of(written).keys() if not x.endswith(KEPT)):
        changed, chance = copy.deepcopy(written), draw.random()
        if chance < 0.25:
            text_of(changed).pop(key, None)
        elif chance < 0.5:
            text_of(changed)[key] = None
        else:
            continue
        with contextlib.suppress(Exception):  # its checks raise errors of many types
            transformers.AutoConfig.for_model(**copy.deepcopy(changed))
            written = changed
    return written


def runnable(name, draw):
    """A thinned config that transformers runs, its model and its logits."""
    for _ in range(30):
        written = thinned(CONFIGS[name], draw)
        with contextlib.suppress(Exception):  # some nulls pass its checks, and fail when it runs
            model = build(written)
            return written, model, logits_of(model, TOKENS)
    raise AssertionError("transformers ran none of the configs")


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("name", CONFIGS)
def test_absent_and_null_fields(name, seed, tmp_path):
    written, model, expected = runnable(name, random.Random(f"{name} {seed}"))
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert error_of(all_logits(open_exact(tmp_path)), expected) < 1e-4, written

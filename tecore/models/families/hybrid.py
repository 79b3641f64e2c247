"""What hybrid families share: the kinds of their layers, and the Mamba-2 layer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tecore.models.config import FULL
from tecore.models.fields import MAX_COUNT, MAX_WIDTH

if TYPE_CHECKING:
    from tecore.models.checkpoints.gguf_config import GgufSettings
    from tecore.models.config import Config
    from tecore.models.scope import Scope
    from tecore.models.symbols import Symbol

LINEAR = "linear_attention"
_OLDER_KINDS = {"mamba": LINEAR, "attention": FULL}

GGUF_NAMES = {"A": "ssm_a", "dt_bias": "ssm_dt.bias", "conv1d": "ssm_conv1d", "norm": "ssm_norm"}
GGUF_NAMES |= {"in_proj": "ssm_in", "out_proj": "ssm_out", "D": "ssm_d"}


def within(module: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{module}.{name}": stored for name, stored in names.items()}


def layer_kinds(config: Config, known: Iterable[str], length: int = 0) -> list[str]:
    """Each layer's kind as transformers now spells it, or nothing if the config lists none."""
    key = config.first("layer_types", "layers_block_type")
    kinds = [_OLDER_KINDS.get(each, each) for each in config.items(key, str, length)]
    if not set(kinds) <= set(known):
        raise config.unsupported(key, ", ".join(known))
    return kinds


def attending_layers(config: dict[str, Any], file: GgufSettings) -> list[bool]:
    """GGUF gives the other layers no KV heads. This leaves the config with the one count."""
    key, layers = "attention.head_count_kv", config["num_hidden_layers"]
    if not isinstance(file.get(key), list):
        return [file.get(key) != 0] * layers
    counts = file.items(key, int, file.size("block_count", MAX_COUNT))[:layers]
    if len(set(counts) - {0}) > 1:
        raise file.unsupported(key, "one count for all the layers that attend")
    config["num_key_value_heads"] = max(counts) or config["num_attention_heads"]
    return [count > 0 for count in counts]


def head_size(file: GgufSettings) -> int:
    """Of a recurrence's values."""
    inner, heads = (
        file.size("ssm.inner_size", MAX_WIDTH),
        file.size("ssm.time_step_rank", MAX_COUNT),
    )
    if inner % heads:
        raise file.wrong("ssm.inner_size", f"a multiple of the {heads} heads")
    return inner // heads


class Mamba2(NamedTuple):
    """A Mamba-2 layer's sizes and options, which each family spells in its own way."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int
    conv_bias: bool
    bias: bool
    activation: str
    eps: float

    def __call__(self, mixer: Scope, x: Symbol) -> Symbol:
        heads, groups = self.heads, self.groups
        inner, shared = heads * self.head_dim, groups * self.state_dim
        projected = mixer.linear("in_proj", x, 2 * (inner + shared) + heads, bias=self.bias)
        gate, h, steps = projected.split(inner, inner + 2 * shared, heads)
        options: dict[str, Any] = {"bias": self.conv_bias, "activation": self.activation}
        v, k, q = mixer.causal_conv("conv1d", h, self.conv_width, **options).split(
            inner, shared, shared
        )
        rows = q.reshape(groups, -1), k.reshape(groups, -1), v.reshape(heads, -1), steps
        weights = mixer.decay_rates(heads), mixer.weight("dt_bias", heads), mixer.weight("D", heads)
        low, high = _step_limits(mixer.config)
        h = mixer.mamba2_scan(*rows, *weights, gate=gate, min_step=low, max_step=high)
        h = h.reshape(groups, -1)
        stored = h.shape if mixer.has("A") else (inner,)  # GGUF has a row for each group
        norm = mixer.weight("norm.weight", *stored).reshape(h.shape)
        return mixer.linear(
            "out_proj", mixer.rms_norm(norm, h, eps=self.eps), x.shape, bias=self.bias
        )


def _step_limits(config: Config) -> tuple[float, float]:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    key = config.first("mamba_dt_limit", "time_step_limit")
    given = config.get(key, (0.0, math.inf))
    try:
        low, high = (float(x["__float__"] if isinstance(x, dict) else x) for x in given)
    except (KeyError, TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise config.wrong(key, "a lower and an upper limit")
    return low, high

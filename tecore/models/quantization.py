"""Recognises W8A8 checkpoints, and names the quantisation that tecore has no kernels for."""

from __future__ import annotations

from typing import NamedTuple

from tecore.models.fields import Fields


class Activations(NamedTuple):
    """How a W8A8 layer quantises its input."""

    dynamic: bool = True
    symmetric: bool = True


def read_quantization(config: Fields) -> tuple[Activations | None, list[str]]:
    """Read a quantization_config: its W8A8 scheme, if any, and what tecore does not cover."""
    if not config.values:
        return None, []
    method = config.text("quant_method").replace("_", "-")
    if method == "w8a8-int8":
        return Activations(), []
    if method in ("gptq", "awq", "mxfp4") and config.literal("bits", 4) in (4, 8):
        return None, []
    schemes, grouped = [], False
    if method == "quark":
        schemes = [_quark_scheme(config.section("global_quant_config"))]
    elif method in ("compressed-tensors", "sparseml"):
        by_name = config.section("config_groups")
        groups = [by_name.section(name) for name in by_name.values]
        grouped = any(map(_weights_only, groups))
        schemes = [_compressed_scheme(group) for group in groups if not _weights_only(group)]

    uncovered = []
    covered = list(dict.fromkeys(scheme for scheme in schemes if scheme is not None))
    if not (schemes or grouped) or None in schemes:
        uncovered.append(
            f"The {method or 'unnamed'} quantisation is not covered. Integer weights of 4 or 8 "
            "bits are, and W8A8 with symmetric weights scaled per channel or per tensor."
        )
    if len(covered) > 1:
        uncovered.append("Layers quantise their inputs in several ways; only the first is built.")
    if "kv_cache_scheme" in config:
        uncovered.append("The KV cache's stored scales are not read.")
    return (covered[0] if covered else None), uncovered


def _weights_only(group: Fields) -> bool:
    weights = group.section("weights")
    integers = weights.text("type", "int") == "int" and weights.literal("num_bits") in (4, 8)
    return integers and not group.section("input_activations").values


def _compressed_scheme(group: Fields) -> Activations | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not (_is_int8(weights, "channel") and _is_int8(inputs, "token")):
        return None
    if not weights.flag("symmetric", True):
        return None
    return Activations(inputs.flag("dynamic"), inputs.flag("symmetric", True))


def _is_int8(tensor: Fields, finest: str) -> bool:
    return (
        bool(tensor.values)
        and tensor.size("num_bits", 64, 8) == 8
        and tensor.text("type", "int") == "int"
        and tensor.text("strategy", "tensor") in ("tensor", finest)
    )


def _quark_scheme(config: Fields) -> Activations | None:
    weights, inputs = config.section("weight"), config.section("input_tensors")
    for tensor in (weights, inputs):
        if tensor.text("dtype") != "int8" or tensor.text("qscheme") == "per_group":
            return None
    if not weights.flag("symmetric", True):
        return None
    return Activations(inputs.flag("is_dynamic"), inputs.flag("symmetric", True))

"""compressed-tensors, in and out: layers that transformers loaded, and saving quantised ones."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tecore.api.grouped import GroupedLinear
from tecore.api.layers import Layer, QuantLinear
from tecore.integrations.hf.experts import STACKS
from tecore.integrations.hf.store import DTYPES
from tecore.integrations.hf.verdicts import twin_of
from tecore.integrations.hf.weight import PackedWeight, is_whole
from tecore.integrations.quantised import compressed_config, quantised_layer

_MODULE_ATTRIBUTES = "forward", "quantization_scheme", "quantization_status", "quantization_enabled"
_MODEL_ATTRIBUTES = "hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions"
_EXPERTS = r"re:.*\.experts\.\d+\..*"


def is_loaded(module: nn.Module) -> bool:
    return vars(module).get("quantization_scheme") is not None


def read_layers(model: nn.Module) -> dict[nn.Module, Layer] | str:
    """A layer for every quantised module, or else why none is taken: they decompress together."""
    compressor = getattr(getattr(model, "hf_quantizer", None), "compressor", None)
    if compressor is None or compressor.transform_config:
        return "its quantisation was not loaded by transformers, or has transforms"
    layers = {}
    for name, module in model.named_modules():
        if is_loaded(module):
            try:
                layers[module] = _read_layer(module)
            except ValueError as error:
                return f"tecore cannot run the quantised {name}: {error}"
    return layers


def _read_layer(module: nn.Module) -> Layer:
    from compressed_tensors.compressors import BaseCompressor

    if not isinstance(module, nn.Linear):
        raise ValueError("it is not a linear layer")
    scheme, tensors = module.quantization_scheme, module.state_dict()
    weight = tensors.get("weight")
    if weight is not None and weight.dtype in DTYPES:
        # Its first forward pass decompressed it, and left the scales.
        compressor = BaseCompressor.get_value_from_registry(
            getattr(scheme.format, "value", scheme.format)
        )
        tensors = compressor.compress({**tensors, "weight": weight.float()}, scheme)
    config = compressed_config(scheme.model_dump(mode="json"))
    return quantised_layer(config, tensors, module.out_features, module.in_features)


def remove_offloading(model: nn.Module) -> None:
    """Decompressing wraps each module in a cache, which on the CPU only hides its parameters."""
    from compressed_tensors.offload.module import remove_module_offload

    for module in model.modules():
        if "_original_forward_func" in vars(module):
            remove_module_offload(module, onload_tensors=True)
            if module.forward.__func__ is type(module).forward:
                del module.forward


def make_plain(module: nn.Module, weight: torch.Tensor) -> None:
    """Turn a quantised module into the nn.Linear that it was."""
    module._parameters = {"weight": weight, "bias": module._parameters.get("bias")}
    module._buffers = {}
    for name in _MODULE_ATTRIBUTES:
        vars(module).pop(name, None)


def forget_quantiser(model: nn.Module) -> None:
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    for name in _MODEL_ATTRIBUTES:
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)


def save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own method. Quantised layers are written as compressed-tensors."""
    save = type(model).save_pretrained
    linears = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    packed = {name: m.weight._store.settled() for name, m in linears.items() if is_whole(m.weight)}
    layers = {name: each for name, each in packed.items() if _has_codes(each)}
    state = kwargs.pop("state_dict", None) or model.state_dict()
    names_by_scheme: dict[str, list[str]] = defaultdict(list)
    state = dict(state)
    for name, layer in layers.items():
        given: Any = state.get(f"{name}.weight")
        if is_whole(given) and given._store is linears[name].weight._store:
            scheme, tensors = _stored(layer, given.dtype)
            names_by_scheme[json.dumps(scheme)].append(name)
            del state[f"{name}.weight"]
            state |= {f"{name}.{key}": each.contiguous() for key, each in tensors.items()}
    stacks = [name for name in state if name.endswith(STACKS)]
    experts_scheme = _store_experts(model, state, stacks)
    # Plain copies, which are freed with this call. Tied weights must share theirs.
    copies: dict[Any, torch.Tensor] = {}
    for name, each in state.items():
        if isinstance(each, PackedWeight):
            if each._store not in copies:
                copies[each._store] = each._store.values()
            state[name] = each._of(copies[each._store])
    if not (names_by_scheme or experts_scheme):
        return save(model, *args, state_dict=state, **kwargs)
    if stacks and not experts_scheme:  # one by one, transformers would expect their codes
        kwargs["save_original_format"] = False
    routers = [name for name, m in model.named_modules() if type(m).__name__.endswith("Router")]
    model.config.quantization_config = _config(
        names_by_scheme, experts_scheme, [*linears, *routers]
    )
    try:
        return save(model, *args, state_dict=state, **kwargs)
    finally:
        del model.config.quantization_config


def _has_codes(layer: Layer | None) -> bool:
    """Whether it holds integers in a form that is saved as they are."""
    if isinstance(layer, GroupedLinear):
        return not layer._weights.format.unpack and layer._weights.format.bits in (4, 8)
    return isinstance(layer, QuantLinear)


def _store_experts(model: nn.Module, state: dict[str, Any], stacks: list[str]) -> Any:
    """Replace the stacks by each expert's codes, and return their scheme. The format allows that
    only if all have one scheme, and the family's checkpoints name each expert."""
    from transformers.core_model_loading import revert_weight_conversion

    family = twin_of(model, _weight_conversions=None)  # whatever form this one was loaded from
    packed = (state[name] for name in stacks)
    layers: list[Any] = [
        x._store.settled() if isinstance(x, PackedWeight) else None for x in packed
    ]
    if not all(map(_has_codes, layers)):
        return None
    is_grouped = any(0 < _group_size(each) < each.in_features for each in layers)
    schemes, tensors = [], dict[str, torch.Tensor]()
    for name, layer in zip(stacks, layers, strict=True):
        given, parts = state[name], 2 if name.endswith(STACKS[0]) else 1
        # Each matrix's number goes through the renaming in its place.
        count = len(given) * parts
        named = revert_weight_conversion(family, {name: torch.arange(count).view(-1, parts, 1)})
        if len(named) != count or given.shape != given._store.shape:
            return None
        grid, rows = _grid_of(layer, is_grouped), layer.out_features // count
        for key, number in named.items():
            own = slice(int(number) * rows, (int(number) + 1) * rows)
            scheme, stored = _stored_codes(grid, given.dtype, own)
            tensors |= {key.removesuffix("weight") + k: t.contiguous() for k, t in stored.items()}
            schemes.append(scheme)
    if not schemes or any(each != schemes[0] for each in schemes):
        return None
    for name in stacks:
        del state[name]
    state |= tensors
    return schemes[0]


def _config(
    names_by_scheme: dict[str, list[str]], experts_scheme: Any, linears: list[str]
) -> dict[str, Any]:
    groups = {
        f"group_{number}": {
            **json.loads(scheme),
            "targets": names if len(names_by_scheme) > 1 else ["Linear"],
        }
        for number, (scheme, names) in enumerate(names_by_scheme.items())
    }
    if experts_scheme:
        groups["experts"] = {**experts_scheme, "targets": [_EXPERTS]}
    formats = {group["format"] for group in groups.values()}
    quantised = {name for names in names_by_scheme.values() for name in names}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [name for name in linears if name not in quantised],
    }


def _stored(layer: Any, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A layer's scheme, and its tensors."""
    if isinstance(layer, QuantLinear):
        return _stored_int8(layer)
    return _stored_codes(_grid_of(layer, _group_size(layer) > 0), dtype, slice(None))


def _stored_int8(layer: QuantLinear) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    weight, scale, _ = layer._weights.unpacked()
    assert scale is not None
    input_scale, input_azp, symmetric = layer._quantising
    arrays = {"weight": weight, "weight_scale": scale[:, None]}
    inputs = {"dynamic": True, "strategy": "token", "symmetric": symmetric}
    if input_scale is not None:
        inputs = {"dynamic": False, "strategy": "tensor", "symmetric": input_azp is None}
        arrays["input_scale"] = input_scale
        arrays |= {} if input_azp is None else {"input_zero_point": input_azp.astype(np.int8)}
    scheme = {
        "format": "int-quantized",
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True},
        "input_activations": {"num_bits": 8, "type": "int", **inputs},
    }
    return scheme, {name: torch.tensor(each) for name, each in arrays.items()}


class _Grid(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None = None
    bits: int = 8
    is_grouped: bool = False
    order: np.ndarray | None = None


def _group_size(layer: Any) -> int:
    """0 for a scale to each row."""
    return layer._weights.format.scale[0].span if isinstance(layer, GroupedLinear) else 0


def _grid_of(layer: Any, is_grouped: bool) -> _Grid:
    """transformers loads no W8A8 experts, so those are saved as W8A16, with the same weights."""
    if isinstance(layer, QuantLinear):
        weight, scale, _ = layer._weights.unpacked()
        assert scale is not None
        return _Grid(weight.view(np.uint8) ^ 0x80, scale[:, None])
    codes, scales, zero_points = layer._codes()
    return _Grid(
        codes, scales, zero_points, layer._weights.format.bits, is_grouped, layer._weights.order
    )


def _stored_codes(
    grid: _Grid, dtype: torch.dtype, rows: slice
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    codes, scales, bits = grid.codes[rows], grid.scales[rows], grid.bits
    zeros = None if grid.zero_points is None else grid.zero_points[rows]
    (n, k), groups = codes.shape, scales.shape[1]
    weights = {"num_bits": bits, "type": "int", "symmetric": zeros is None, "strategy": "channel"}
    if grid.is_grouped:
        weights |= {"strategy": "group", "group_size": k // groups}
    exact, tensors = torch.tensor(scales), {"weight_shape": torch.tensor([n, k])}
    tensors["weight_scale"] = exact.to(dtype) if (exact.to(dtype) == exact).all() else exact
    if (order := grid.order) is not None:
        weights["actorder"], back = "group", np.argsort(order)
        codes, tensors["weight_g_idx"] = codes[:, back], torch.tensor(back // (k // groups)).int()
    tensors["weight_packed"] = _words(codes, bits)
    if zeros is not None:
        tensors["weight_zero_point"] = _words(zeros.T, bits).T
    return {"format": "pack-quantized", "weights": weights}, tensors


def _words(codes: np.ndarray, bits: int) -> torch.Tensor:
    """Each row's codes in int32 words, lowest bits first."""
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    octets = padded if bits == 8 else padded[:, 0::2] | padded[:, 1::2] << 4
    return torch.from_numpy(np.ascontiguousarray(octets).view(np.int32))

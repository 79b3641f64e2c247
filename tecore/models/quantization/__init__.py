"""The one reader of a `quantization_config`, which gives the scheme of a checkpoint's tensors."""

from __future__ import annotations

from tecore.models.fields import Fields
from tecore.models.quantization.compressed import CompressedTensors
from tecore.models.quantization.gptq import Awq, Gptq
from tecore.models.quantization.mlx import Mlx
from tecore.models.quantization.scheme import Activations, Scheme
from tecore.models.quantization.small_floats import Fp8Scheme, ModelOpt, Mxfp4

__all__ = ["Activations", "Fp8Scheme", "Mxfp4", "Scheme", "read_quantization", "read_scheme"]


def read_scheme(config: Fields, dtype: str) -> Scheme:
    """`dtype` is the model's own. Raises ValueError, naming the field, for what cannot be read."""
    if not config.values:
        return Scheme()
    match _method(config):
        case "compressed-tensors" | "sparseml":
            return CompressedTensors(config, dtype)
        case "gptq":
            return Gptq(config)
        case "awq":
            return Awq(config)
        case "mxfp4":
            return Mxfp4()
        case "fp8" | "fbgemm-fp8":
            return Fp8Scheme(config)
        case "modelopt" | "modelopt-fp4":
            return ModelOpt(config)
        case "mlx":
            return Mlx(config, dtype)
        case "":
            raise ValueError(f"{config.path}quant_method is missing")
    known = "compressed-tensors, gptq, awq, mxfp4, fp8, fbgemm_fp8 and modelopt"
    raise config.unsupported("quant_method", known)


def read_quantization(config: Fields) -> tuple[Activations | None, list[str]]:
    """For choosing kernels without weights: how W8A8 layers quantise their input, if there are
    any, and sentences on what tecore does not cover."""
    try:
        activations = _engines_w8a8(config) or read_scheme(config, "float16").activations()
    except ValueError as error:
        return None, [f"Its quantisation is not covered: {error}."]
    several = ["Layers quantise their inputs in several ways; only the first is built."]
    return (activations[0] if activations else None), several * (len(activations) > 1)


def _method(config: Fields) -> str:
    """MLX names no method, and ModelOpt's older files name only their producer."""
    if "quant_method" in config:
        return config.text("quant_method").replace("_", "-")
    if config.section("producer").text("name") == "modelopt":
        return "modelopt"
    return "mlx" if "bits" in config and "group_size" in config else ""


def _engines_w8a8(config: Fields) -> list[Activations]:
    """W8A8 checkpoints that vLLM reads and runs on tecore's kernels, though Decoder does not."""
    if _method(config) == "w8a8-int8":
        return [Activations()]
    if _method(config) != "quark":
        return []
    layers = config.section("global_quant_config")
    weights, inputs = layers.section("weight"), layers.section("input_tensors")
    for tensor in weights, inputs:
        if tensor.text("dtype") != "int8" or tensor.text("qscheme") == "per_group":
            return []
    if not weights.flag("symmetric", True):
        return []
    return [Activations(inputs.flag("is_dynamic"), inputs.flag("symmetric", True))]

"""MLX's checkpoints, as mlx-lm writes them."""

from __future__ import annotations

from dataclasses import replace

from tecore.models.fields import Fields
from tecore.models.matrices import Blocks, Codes, Form, Fp8, Matrix, Rows
from tecore.models.quantization.scheme import (
    Scheme,
    finite,
    read_bits,
    read_group_size,
    spellings,
    unpacked,
    word_count,
)
from tecore.models.quantization.small_floats import (
    fp8_matrix,
    mxfp4_matrix,
    nvfp4_form,
    nvfp4_matrix,
)
from tecore.models.tensors import FLOATS, NamedTensors

_MODES = ("affine", "mxfp4", "nvfp4", "mxfp8")


class Mlx(Scheme):
    """In the "affine" mode, weight = scales * code + biases. A field that is named after a module
    gives that module's own settings."""

    def __init__(self, config: Fields, dtype: str) -> None:
        self._config, self._dtype = config, dtype
        self._usual = self._read(config)

    def _read(self, settings: Fields) -> Codes | str:
        """The affine form, or the name of another mode."""
        if (mode := settings.text("mode", "affine")) not in _MODES:
            raise settings.unsupported("mode", ", ".join(_MODES))
        if mode != "affine":
            return mode
        bits = read_bits(settings.over({"bits": 4}), "bits")
        return Codes(bits, read_group_size(settings, 64), False, self._dtype, offsets=True)

    def _of(self, module: str) -> Codes | str | None:
        key = self._config.first(*spellings(module))
        own = self._config.values.get(key, True)
        if isinstance(own, bool):
            return self._usual if own else None
        return self._read(self._config.section(key))

    def form(self, module: str, k: int) -> Form | None:
        found = self._of(module)
        if isinstance(found, str):
            return {"mxfp4": Blocks("MXFP4"), "nvfp4": nvfp4_form(k), "mxfp8": Fp8(32)}[found]
        return found if found and k % (found.group_size or k) == 0 else None

    def matrix(self, tensors: NamedTensors, module: str, n: int, k: int) -> Matrix | None:
        weight, scales, biases = (f"{module}.{name}" for name in ("weight", "scales", "biases"))
        if scales not in tensors or (found := self._of(module)) is None:
            return None
        if found == "mxfp4":
            return mxfp4_matrix(tensors, module, n, k, (weight, scales))
        if found == "nvfp4":
            return nvfp4_matrix(tensors, module, n, k, (weight, scales), 1.0)
        if found == "mxfp8":
            return fp8_matrix(tensors, module, n, k, scales, (1, 32))
        assert isinstance(found, Codes)
        form = replace(found, group_size=found.group_size or k)
        tensors.claim(weight, (n, word_count(k, form.bits)), ("U32",))
        scale_type = tensors.claim(scales, (n, k // form.group_size))
        tensors.claim(biases, (n, k // form.group_size), (scale_type,))

        def read() -> Rows:
            return {
                "codes": unpacked(tensors.read(weight), form.bits),
                "scales": finite(scales, tensors.read(scales)),
                "offsets": finite(biases, tensors.read(biases)),
            }

        return Matrix(module, n, k, replace(form, scale_dtype=FLOATS[scale_type]), read)

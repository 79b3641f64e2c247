"""A library's header for C and C++: each kernel as a function on pointers and lengths."""

from __future__ import annotations

import itertools
import re
import string
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tecore import catalog
from tecore.catalog.definition import ALONE
from tecore.export import packed_model
from tecore.runtime import abi, outputs
from tecore.runtime.manifest import KernelRecord, Manifest

_FIRST_LINE = re.compile(rb"/\* Kernels for \S+, written by `tecore build --header`")
HEADER = outputs.Kind(
    "a header that tecore wrote", lambda file: bool(_FIRST_LINE.match(file.read(200)))
)

_TYPES = {"float32": "float", "float16": "tecore_float16", "bfloat16": "tecore_bfloat16"}
_EAX, _EBX, _ECX = range(3)
_WIDTH = 100


def _cpuid(leaf: int, subleaf: int, register: int, *bits: int) -> str:
    return f"tecore_cpuid_({leaf:#x}, {subleaf}, {register}, {sum(1 << bit for bit in bits):#x})"


# What must hold for each feature, those that others imply last.
_FEATURE_TESTS = {
    "avx512bf16": [_cpuid(7, 1, _EAX, 5)],
    "avx512vnni": [_cpuid(7, 0, _ECX, 11)],
    "avx512": [_cpuid(7, 0, _EBX, 16, 17, 28, 30, 31), "tecore_xcr0_(0xe6)"],  # F DQ CD BW VL
    "avxvnni": [_cpuid(7, 1, _EAX, 4)],
    "avx2": [
        _cpuid(1, 0, _ECX, 12, 22, 28, 29),  # FMA, MOVBE, AVX, F16C
        _cpuid(7, 0, _EBX, 3, 5, 8),  # BMI1, AVX2, BMI2
        _cpuid(0x80000001, 0, _ECX, 5),  # LZCNT
        "tecore_xcr0_(0x6)",
    ],
    "bf16": ["(getauxval(AT_HWCAP2) >> 14 & 1)"],
    "i8mm": ["(getauxval(AT_HWCAP2) >> 13 & 1)"],
    "dotprod": ["(getauxval(AT_HWCAP) >> 20 & 1)", "(getauxval(AT_HWCAP) >> 8 & 1)"],  # and LSE
}


def _operator(template: str) -> tuple[Callable[..., _Formula], Callable[..., _Formula]]:
    return (
        lambda a, b: _Formula(template.format(a, b)),
        lambda a, b: _Formula(template.format(b, a)),
    )


@dataclass(frozen=True)
class _Formula:
    """Arithmetic on one of these writes C, so that a size is worked out in one place only."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("a size that C can work out may not branch on a length")

    def __neg__(self) -> _Formula:
        return _Formula(f"(-{self})")

    __add__, __radd__ = _operator("({} + {})")
    __sub__, __rsub__ = _operator("({} - {})")
    __mul__, __rmul__ = _operator("({} * {})")
    __floordiv__, __rfloordiv__ = _operator("tecore_floor_divide_({}, {})")


class _Symbols(dict[str, _Formula]):
    """A kernel's lengths in order, and then any others that a size has asked for."""

    def __missing__(self, name: str) -> _Formula:
        return self.setdefault(name, _Formula(name))


def _identifier(name: str) -> str:
    return re.sub(r"\W", lambda found: f"u{ord(found[0]):x}", name, flags=re.ASCII)


def _wrapped(start: str, items: list[str], end: str) -> str:
    """Lines break only between items."""
    text = ", ".join(item.replace(" ", "\0") for item in items)
    lines = textwrap.wrap(text + end.replace(" ", "\0"), _WIDTH - 4, break_long_words=False)
    return "\n    ".join([start, *lines]).replace("\0", " ")


class _Function:
    def __init__(self, name: str, record: KernelRecord) -> None:
        self.name, self.record = name, record
        self.parameters = {_identifier(each["name"]): each for each in record.parameters}
        self.shapes = {
            name: self._shape(name, each["shape"])
            for name, each in self.parameters.items()
            if "shape" in each
        }
        named = itertools.chain(*self.shapes.values())
        self.lengths = list(dict.fromkeys(each for each in named if not each.isdigit()))

    def _shape(self, name: str, declared: list[Any]) -> list[str]:
        """Leading dimensions are one here, and an array of any shape is a matrix."""
        dimensions = declared or [f"{name}_rows", f"{name}_length"]
        kept = ("rows" if each == "..." else str(each) for each in dimensions if each != "*")
        return [f"{each}_" if each in self.parameters else each for each in map(_identifier, kept)]

    def text(self) -> str:
        return "\n\n".join([*self._sizes(), self._call()])

    def _sizes(self) -> Iterator[str]:
        spec, symbols = self.record.spec, _Symbols({each: _Formula(each) for each in self.lengths})
        room: Mapping[str, Any] = catalog.all_ops()[spec.op].room(spec, self.record.layout, symbols)
        for parameter, count in room.items():
            used = [each for each in symbols if re.search(rf"\b{each}\b", str(count))]
            lengths = ", ".join(f"int64_t {each}" for each in used) or "void"
            yield (
                f"/* How many elements `{parameter}` takes. */\n"
                f"static inline int64_t {self.name}_{parameter}_size({lengths}) {{\n"
                f"  return {count};\n}}"
            )

    def _call(self) -> str:
        notes, declared, setup, values = (list[str]() for _ in range(4))
        for name, parameter in self.parameters.items():
            dtype = parameter["dtype"]
            kind = _TYPES.get(dtype, f"{dtype}_t")
            if name not in self.shapes:
                declared.append(f"{kind} {name}")
                values.append(f"tecore_{'float' if dtype == 'float32' else 'integer'}_({name})")
                continue
            shape, optional = self.shapes[name], bool(parameter["optional"])
            notes.append(f"{name} [{', '.join(shape)}]{' or NULL' * optional}")
            declared.append(f"{'' if parameter['written'] else 'const '}{kind} *{name}")
            described = (
                f"{abi.dlpack_word(dtype):#x}, {len(shape)}, shape{len(setup)}_, {optional:d}"
            )
            values.append(f"tecore_array_(&tensors_[{len(setup)}], {name}, {described})")
            setup.append(f"  const int64_t shape{len(setup)}_[] = {{{', '.join(shape)}}};")
        declared += [*(f"int64_t {each}" for each in self.lengths), "tecore_error *error"]
        kernel = f"__tvm_ffi_{self.record.symbol}"
        return "\n".join(
            [
                f"tecore_kernel_ {kernel};",
                textwrap.fill(f"/* {'; '.join(notes)} */", _WIDTH, subsequent_indent=" * "),
                _wrapped(f"static inline tecore_status {self.name}(", declared, ") {"),
                *setup,
                f"  tecore_tensor_ tensors_[{len(setup)}];",
                _wrapped(f"  tecore_value_ values_[{len(values) + 1}] = {{", values, "};"),
                f"  return tecore_call_({kernel}, values_, {len(values)}, error);",
                "}",
            ]
        )


def _short_name(record: KernelRecord) -> str:
    """The spec's name, with a user's op called by its own and without its digest."""
    spec = record.spec.compiled
    variant = {
        role: value.rpartition("_")[0] if spec.definition(role) else value
        for role, value in spec.variant
    }
    op = variant.pop(ALONE, spec.op)
    sizes = (f"{size}{value}" for size, value in spec.sizes)
    return "_".join([op, spec.dtype, *sizes, *map("_".join, variant.items())])


def _functions(manifest: Manifest) -> list[_Function]:
    """One for each kernel. Of a matmul's records, that for no size in particular serves all."""
    records: dict[Any, KernelRecord] = {}
    for record in manifest.kernels:
        spec = record.spec
        is_own = catalog.all_ops()[spec.op].backend == "te"  # oneDNN's plans need Python
        if is_own and (spec == spec.compiled or spec.compiled not in records):
            records[spec.compiled] = record
    names = {spec: _short_name(record) for spec, record in records.items()}
    counts = Counter(names.values())
    return [
        _Function(f"tecore_{name if counts[name] == 1 else spec.name}", records[spec])
        for spec, name in names.items()
    ]


def _template(name: str, **fields: object) -> str:
    text = (Path(__file__).parent / "c" / name).read_text(encoding="utf-8")
    return string.Template(text).substitute(vars(abi), **fields)


def _decoder(manifest: Manifest) -> str:
    symbols = dict.fromkeys(record.symbol for record in manifest.kernels)
    return _template(
        "decoder.h",
        **{word.name: word.value for word in (*packed_model.Head, *abi.Replay)},
        REPLAY=len(packed_model.Head),
        MAGIC_VALUE=hex(int.from_bytes(packed_model.MAGIC, "little")),
        VERSION_VALUE=packed_model.VERSION,
        CHECKSUM_BASE=hex(packed_model.CHECKSUM_BASE),
        DECLARATIONS="\n".join(f"tecore_kernel_ __tvm_ffi_{each};" for each in symbols),
        LOOKUPS="\n".join(
            f'  if (!strcmp(symbol, "{each}")) return __tvm_ffi_{each};' for each in symbols
        ),
    )


def header_of(manifest: Manifest) -> str:
    target = manifest.target
    tests = [
        f'  if (!{test}) lacking = "{feature}";'
        for feature, each in _FEATURE_TESTS.items()
        if feature in target.features
        for test in each
    ]
    parts = [each.text() for each in _functions(manifest)]
    if manifest.model:
        parts.append(_decoder(manifest))
    return _template(
        "common.h",
        TARGET=target.name,
        ARCH=target.arch,
        FEATURE_TESTS="\n".join(tests),
        QUOTA=_template("quota.h"),
        FUNCTIONS="\n\n".join(parts),
    )

"""Float weights to codes. Each lane tries one scale and zero point on a whole group."""

from __future__ import annotations

from tvm import tirx

from tecore import ir
from tecore.formats.format import CHUNK, Format
from tecore.formats.weights import weight_format
from tecore.intrinsics import VectorUnit
from tecore.intrinsics.portable import ROUNDER, cast, halves, multiply_add
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Operand
from tecore.schedules.context import Context
from tecore.schedules.gemm.unpacking import E7M5_BIAS, field_value

_CANDIDATES = 32
_GRAIN = 4096  # weights worth a thread


def _lanes(value: float) -> Expr:
    return ir.splat(float(value), _CANDIDATES)


def _integers(value: Expr) -> Expr:
    return ir.splat(ir.index(value).astype("int32"), _CANDIDATES)


def _rounded(value: Expr) -> Expr:
    return ir.let(value + ir.splat(ROUNDER, ir.lanes_of(value))) - ROUNDER


def _candidates(unit: VectorUnit, form: Format, low: Expr, high: Expr) -> tuple[Expr, Expr, Expr]:
    """The stored words, scales and zero points to try, for a group of this range."""
    lane, scale_dtype = tirx.Ramp(0, 1, _CANDIDATES), form.scale[0].dtype
    if scale_dtype == "bfloat16":
        if form.bits == 8:
            fitting = ir.bits(ir.let(tirx.max(high, -low) / 127.0), "int32") >> 16
            tried = _integers(fitting - 1) + lane
        else:  # from just over the scale that spans the range, to a quarter less
            fitting = ir.bits(ir.let(tirx.max(high / 7.0, -low / 8.0)), "int32") >> 16
            tried = _integers(fitting + 8) - lane * _integers(2)
        words = cast(tirx.max(tried, _integers(128)), "uint16")
        return words, ir.let(field_value(unit, scale_dtype, words)), _lanes(1 << form.bits - 1)
    # Steps of about 2%, from just over the scale that spans the range. Longer groups clip more.
    fitting = (ir.bits(ir.let((high - low) / 15.0), "int32") - E7M5_BIAS) >> 18
    pace = 1 if 0 < form.scale[0].span <= 2 * CHUNK else 2
    tried = _integers(fitting + 4) - (lane >> _integers(1)) * _integers(pace)
    words = ir.let(ir.clamp(tried, _integers(0), _integers(4095)) << _integers(4))
    scale = ir.let(field_value(unit, scale_dtype, words))
    # The two zero points on either side of the one that would centre the range.
    centring = _lanes(7) - ir.splat((high + low) * 0.5, _CANDIDATES) / scale
    near = ir.clamp(centring + cast(lane & _integers(1), "float32"), _lanes(0), _lanes(15))
    zero = ir.let(_rounded(near))
    return cast(words | cast(zero, "int32"), "uint16"), scale, zero


def _level(value: Expr, inverse: Expr, zero: Expr, form: Format) -> Expr:
    lanes = ir.lanes_of(value)
    limits = ir.splat(0.0, lanes), ir.splat(float(form.largest_level), lanes)
    return ir.let(_rounded(ir.clamp(multiply_add(value, inverse, zero), *limits)))


def _quantise_group(
    context: Context, form: Format, source: Pointer, length: Expr, codes: Pointer, word: Pointer
) -> None:
    def weight(at: Expr) -> Expr:
        return ir.let(context.unit.widen(source[at], context.dtype))

    low, high, squares = ir.Cell(0.0), ir.Cell(0.0), ir.Cell(0.0)
    with ir.loop(length) as at:
        value = weight(at)
        low.set(tirx.min(low.live, value))
        high.set(tirx.max(high.live, value))
        squares.add(value * value)
    words, scale, zero = _candidates(context.unit, form, low.get(), high.get())
    inverse, errors = ir.let(_lanes(1) / scale), ir.Cell(_lanes(0))
    # Errors are measured against the range, so that their squares neither vanish nor overflow.
    norm = ir.let(1.0 / tirx.max(high.get() - low.get(), 1e-30))
    typical = ir.let(ir.llvm("sqrt", "float32", squares.get() / length.astype("float32")) * norm)
    step = ir.let(scale * ir.splat(norm, _CANDIDATES))
    with ir.loop(length) as at:
        value = weight(at)
        level = _level(ir.splat(value, _CANDIDATES), inverse, zero, form)
        error = ir.let(multiply_add(zero - level, step, ir.splat(value * norm, _CANDIDATES)))
        # A large weight matters more than its share of the squared error says.
        importance = ir.splat(typical + tirx.abs(value) * norm, _CANDIDATES)
        errors.set(multiply_add(error * importance, error, errors.live))
    # Errors are not negative, so they order as integers. The low bits carry the lane.
    ranked = ir.bits(errors.get(), "int32") & _integers(-_CANDIDATES) | tirx.Ramp(0, 1, _CANDIDATES)
    while ir.lanes_of(ranked) > 1:
        ranked = ir.let(tirx.Min(*halves(ranked)))
    chosen = []
    for vector in words, inverse, zero:
        spilled = ir.stack(ir.element_of(vector), _CANDIDATES)
        spilled.store(0, vector)
        chosen.append(spilled[ir.index(ranked) & _CANDIDATES - 1])
    word[0] = chosen[0]
    with ir.loop(length) as at:
        codes[at] = _level(weight(at), chosen[1], chosen[2], form).astype("int32")


def quantise(context: Context) -> None:
    form = weight_format(context.spec.choice("weights"))
    span, context.micro_kernel = form.scale[0].span, f"{context.target.name}-vector"
    with context.entry(
        Operand("codes", "uint8", ("n", "k"), written=True),
        Operand("scales", "uint8", ("n", "scales_bytes"), written=True),
        Operand("weight", context.dtype, ("n", "k")),
    ) as call:
        n, k, found = call["n"], call["k"], call["scales_bytes"]
        message = f"weight has K = {{}}; wanted a multiple of the group size, {span}"
        call.require(k % (span or 1) == 0, message, k)
        length, groups = (ir.index(span), ir.let(k // span)) if span else (k, ir.index(1))
        message = "scales has rows of {} bytes; wanted {}"
        call.require(found == 2 * groups, message, found, 2 * groups)
        tasks = ir.let(ir.clamp(n * k // _GRAIN, 1, call.threads))
        with ir.parallel(tasks) as task, ir.loop(*ir.part(n, tasks, task)) as row:
            source, codes = call.weight.row(row), call.codes.row(row)
            words = call.scales.row(row).view("uint16")
            with ir.loop(groups) as group:
                first = ir.let(group * length)
                _quantise_group(context, form, source + first, length, codes + first, words + group)

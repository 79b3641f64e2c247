"""Where a GGUF file keeps each type's fields and codes in a block: one unpacker a type.

They run on a kernel's expressions when weights are packed, and on NumPy arrays when scales are
checked.
"""

from __future__ import annotations

from collections.abc import Callable

from tecore.formats.format import Block, Number, Unpacked

_EACH_BYTE = 0x01010101
_SIGN_OF_HALF = 0x8000

Values = Callable[[int], Number]


def _numbers(read: Block, start: int, bits: int) -> Values:
    """Numbers of 1 to 16 bits that lie one after another, from the low bits of a byte up."""
    if bits >= 8:
        return lambda nth: read(start + nth * bits // 8, bits // 8)
    return lambda nth: read(start + nth * bits // 8) >> nth * bits % 8 & (1 << bits) - 1


def _half(read: Block, at: int) -> Values:
    return _numbers(read, at, 16)


def _negated_half(read: Block, at: int) -> Values:
    return lambda _: read(at, 2) ^ _SIGN_OF_HALF


def _joined(low: Values, high: Values, shift: int) -> Values:
    return lambda nth: low(nth) | high(nth) << shift


def _plane(read: Block, start: int, bits: int, run: int) -> Values:
    """Codes of `bits` bits, where `run` bytes hold as many consecutive codes at each shift."""
    per_byte, mask = 8 // bits, _EACH_BYTE * ((1 << bits) - 1)

    def codes(k: int) -> Number:
        turn = k // run
        return read(start + turn // per_byte * run + k % run, 4) >> turn % per_byte * bits & mask

    return codes


def _spread(bits: Number) -> Number:
    """The four lowest bits, one in each byte."""
    return (bits & 15) * 0x204081 & _EACH_BYTE


def _single_bits(read: Block, start: int) -> Values:
    return lambda k: _spread(read(start + k // 8) >> k % 8)


def _even_signs(seven: Values) -> Values:
    """Sign bits, of which the file keeps seven in eight: the last makes their count even."""

    def signs(k: int) -> Number:
        first, rest = _spread(seven(k // 8)), _spread(seven(k // 8) >> 4 & 7)
        return first if k % 8 == 0 else rest | (first + rest) * _EACH_BYTE & 1 << 24

    return signs


def q1_0(read: Block) -> Unpacked:
    return {"d": _half(read, 0), "codes": _single_bits(read, 2)}


def q2_0(read: Block) -> Unpacked:
    code = _numbers(read, 2, 2)
    return {"d": _half(read, 0), "codes": lambda k: sum(code(k + j) << 8 * j for j in range(4))}


def q4_0(read: Block) -> Unpacked:
    return {"d": _half(read, 0), "codes": _plane(read, 2, 4, 16)}


def q4_1(read: Block) -> Unpacked:
    return {"d": _half(read, 0), "m": _half(read, 2), "codes": _plane(read, 4, 4, 16)}


def q5_0(read: Block) -> Unpacked:
    return {"d": _half(read, 0), "codes": _joined(_plane(read, 6, 4, 16), _single_bits(read, 2), 4)}


def q5_1(read: Block) -> Unpacked:
    return {**q4_1(read), "codes": _joined(_plane(read, 8, 4, 16), _single_bits(read, 4), 4)}


def q8_0(read: Block) -> Unpacked:
    return {"d": _half(read, 0), "codes": lambda k: read(2 + k, 4) ^ 128 * _EACH_BYTE}


def mxfp4(read: Block) -> Unpacked:
    return {"e": _numbers(read, 0, 8), "codes": _plane(read, 1, 4, 16)}


def nvfp4(read: Block) -> Unpacked:
    return {"d": lambda nth: read(nth) & 127, "codes": _plane(read, 4, 4, 8)}


def q2_k(read: Block) -> Unpacked:
    return {
        "d": _half(read, 80),
        "dmin": _negated_half(read, 82),
        "sc": lambda nth: read(nth) & 15,
        "m": lambda nth: read(nth) >> 4,
        "codes": _plane(read, 16, 2, 32),
    }


def q3_k(read: Block) -> Unpacked:
    def scale(nth: int) -> Number:
        low = read(96 + nth % 8) >> nth // 8 * 4 & 15
        high = read(104 + nth % 4) >> nth // 4 * 2 & 3
        return (low | high << 4) - 32

    codes = _joined(_plane(read, 32, 2, 32), _plane(read, 0, 1, 32), 2)
    return {"d": _half(read, 108), "sc": scale, "codes": codes}


def q4_k(read: Block) -> Unpacked:
    def six_bits(start: int, shift: int) -> Values:
        def value(nth: int) -> Number:
            first = read(start + nth % 4)
            return first & 63 if nth < 4 else read(8 + nth) >> shift & 15 | first >> 6 << 4

        return value

    return {
        "d": _half(read, 0),
        "dmin": _negated_half(read, 2),
        "sc": six_bits(4, 0),
        "m": six_bits(8, 4),
        "codes": _plane(read, 16, 4, 32),
    }


def q5_k(read: Block) -> Unpacked:
    return {**q4_k(read), "codes": _joined(_plane(read, 48, 4, 32), _plane(read, 16, 1, 32), 4)}


def q6_k(read: Block) -> Unpacked:
    codes = _joined(_plane(read, 0, 4, 64), _plane(read, 128, 2, 32), 4)
    return {"d": _half(read, 208), "sc": _numbers(read, 192, 8), "codes": codes}


def tq1_0(read: Block) -> Unpacked:
    def trit(k: int) -> Number:
        first, start, run = (0, 0, 32) if k < 160 else (160, 32, 16) if k < 240 else (240, 48, 4)
        digit, byte = divmod(k - first, run)
        return (read(start + byte) * 3**digit & 255) * 3 >> 8  # a byte is a fraction, in base 3

    return {
        "d": _half(read, 52),
        "index": lambda nth: sum(trit(8 * nth + j) * 3**j for j in range(8)),
    }


def tq2_0(read: Block) -> Unpacked:
    return {"d": _half(read, 64), "codes": _plane(read, 0, 2, 32)}


def iq1_s(read: Block) -> Unpacked:
    word = _numbers(read, 34, 16)

    def high(nth: int) -> Number:
        return word(nth // 4) >> nth % 4 * 3 & 7 | word(nth // 4) >> 15 << 3

    index = _joined(_numbers(read, 2, 8), high, 8)
    return {"d": _half(read, 0), "sc": lambda nth: word(nth) >> 12 & 7, "index": index}


def iq1_m(read: Block) -> Unpacked:
    word = _numbers(read, 48, 16)
    return {
        "d": lambda _: sum(word(j) >> 12 << 4 * j for j in range(4)),
        "sc": lambda nth: word(nth // 4) >> nth % 4 * 3 & 7,
        "index": _joined(_numbers(read, 0, 8), _numbers(read, 32, 4), 8),
    }


def _scales_over_signs(read: Block, start: int, stride: int) -> Unpacked:
    """From a word for each 32 weights: a scale in the top four bits, and four times seven signs."""

    def word(nth: int) -> Number:
        return read(start + nth * stride, 4)

    signs = _even_signs(lambda nth: word(nth // 4) >> nth % 4 * 7)
    return {"d": _half(read, 0), "sc": lambda nth: word(nth) >> 28, "codes": signs}


def iq2_xxs(read: Block) -> Unpacked:
    return {**_scales_over_signs(read, 6, 8), "index": lambda nth: read(2 + nth // 4 * 8 + nth % 4)}


def iq2_xs(read: Block) -> Unpacked:
    word = _numbers(read, 2, 16)
    return {
        "d": _half(read, 0),
        "sc": _numbers(read, 66, 4),
        "index": lambda nth: word(nth) & 511,
        "codes": _even_signs(lambda nth: word(nth) >> 9),
    }


def iq2_s(read: Block) -> Unpacked:
    return {
        "d": _half(read, 0),
        "sc": _numbers(read, 74, 4),
        "index": _joined(_numbers(read, 2, 8), _numbers(read, 66, 2), 8),
        "codes": _single_bits(read, 34),
    }


def iq3_xxs(read: Block) -> Unpacked:
    return {**_scales_over_signs(read, 66, 4), "index": _numbers(read, 2, 8)}


def iq3_s(read: Block) -> Unpacked:
    return {
        "d": _half(read, 0),
        "sc": _numbers(read, 106, 4),
        "index": _joined(_numbers(read, 2, 8), _numbers(read, 66, 1), 8),
        "codes": _single_bits(read, 74),
    }


def iq4_xs(read: Block) -> Unpacked:
    scale = _joined(_numbers(read, 4, 4), _numbers(read, 2, 2), 4)
    return {"d": _half(read, 0), "sc": lambda nth: scale(nth) - 32, "codes": _plane(read, 8, 4, 16)}

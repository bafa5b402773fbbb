"""ggml's tensor types: their sizes, and the bits that make a block of random bytes valid."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_LEAST_HALF = 2.0**-24
_HALF_BUT_SIGN = 0x7FFF


class Bits(NamedTuple):
    """Of a block read as one little-endian number: those in `mask` are as in `value`, the rest are free."""

    mask: int
    value: int


Scale = Callable[[float], Bits]  # from the factor that every weight is to be multiplied by


@dataclass(frozen=True)
class TensorType:
    name: str
    weights: int  # in a block
    size: int  # of a block
    rms: float = 1  # of its weights, at a scale of 1
    scale: Scale | None = None  # None for integers


def _half(number: float) -> int:
    return int.from_bytes(struct.pack("<e", max(number, _LEAST_HALF)), "little")


def _at(offset: int) -> Scale:
    """The sign stays random, which centres weights whose codes are lopsided."""
    return lambda scale: Bits(_HALF_BUT_SIGN << 8 * offset, _half(scale) << 8 * offset)


def _with_minimum(offset: int, ratio: float) -> Scale:
    """A second half follows the scale. At this ratio to it, the weights are centred."""

    def bits(scale: float) -> Bits:
        scale = struct.unpack("<e", _half(scale).to_bytes(2, "little"))[0]
        both = int.from_bytes(struct.pack("<ee", scale, scale * ratio), "little")
        return Bits(0xFFFFFFFF << 8 * offset, both << 8 * offset)

    return bits


def _in_nibbles(scale: float) -> Bits:
    places = [8 * byte + 4 for byte in (49, 51, 53, 55)]
    nibbles = (_half(scale) >> 4 * number & 0xF for number in range(4))
    return Bits(sum(0xF << at for at in places), sum(x << at for x, at in zip(nibbles, places, strict=True)))


def _exponent(width: int, at: int, bias: int) -> Scale:
    return lambda scale: Bits((2**width - 1) << at, max(bias + round(math.log2(scale)), 1) << at)


def _four_bytes(scale: float) -> Bits:
    """Unsigned floats of 4 and 3 bits, on which 0x40 stands for a scale of 1."""
    code = round(0x40 + 8 * math.log2(scale)) if scale >= 2**-7 else max(round(scale * 2**10), 1)
    return Bits(0xFFFFFFFF, code * 0x01010101)


_MANTISSA_RMS = 1.53

# By ggml's number. The layouts are those of ggml-common.h, and each RMS was measured on random bytes.
TYPES = {
    0: TensorType("F32", 1, 4, _MANTISSA_RMS, _exponent(8, 23, 127)),
    1: TensorType("F16", 1, 2, _MANTISSA_RMS, _exponent(5, 10, 15)),
    2: TensorType("Q4_0", 32, 18, 4.6, _at(0)),
    3: TensorType("Q4_1", 32, 20, 4.6, _with_minimum(0, -7.5)),
    6: TensorType("Q5_0", 32, 22, 9.3, _at(0)),
    7: TensorType("Q5_1", 32, 24, 9.2, _with_minimum(0, -15.5)),
    8: TensorType("Q8_0", 32, 34, 74, _at(0)),
    10: TensorType("Q2_K", 256, 84, 13.9, _with_minimum(80, 1.5)),
    11: TensorType("Q3_K", 256, 110, 43, _at(108)),
    12: TensorType("Q4_K", 256, 144, 259, _with_minimum(0, 7.5)),
    13: TensorType("Q5_K", 256, 176, 527, _with_minimum(0, 15.5)),
    14: TensorType("Q6_K", 256, 210, 1360, _at(208)),
    16: TensorType("IQ2_XXS", 256, 66, 53, _at(0)),
    17: TensorType("IQ2_XS", 256, 74, 56, _at(0)),
    18: TensorType("IQ3_XXS", 256, 98, 143, _at(0)),
    19: TensorType("IQ1_S", 256, 50, 7.2, _at(0)),
    20: TensorType("IQ4_NL", 32, 18, 68, _at(0)),
    21: TensorType("IQ3_S", 256, 110, 140, _at(0)),
    22: TensorType("IQ2_S", 256, 82, 56, _at(0)),
    23: TensorType("IQ4_XS", 256, 136, 1250, _at(0)),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8, _MANTISSA_RMS, _exponent(11, 52, 1023)),
    29: TensorType("IQ1_M", 256, 56, 7.2, _in_nibbles),
    30: TensorType("BF16", 1, 2, _MANTISSA_RMS, _exponent(8, 7, 127)),
    34: TensorType("TQ1_0", 256, 54, 0.82, _at(52)),
    35: TensorType("TQ2_0", 256, 66, 1.2, _at(64)),
    39: TensorType("MXFP4", 32, 17, 5.9, _exponent(8, 0, 128)),
    40: TensorType("NVFP4", 64, 36, 5.9, _four_bytes),
    41: TensorType("Q1_0", 128, 18, 1, _at(0)),
    42: TensorType("Q2_0", 64, 18, 1.2, _at(0)),
}
NUMBERS = {each.name: number for number, each in TYPES.items()}

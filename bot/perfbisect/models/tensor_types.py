"""ggml's tensor types: their sizes, and the bits that make a block of random bytes valid."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_LEAST_HALF = 2.0**-24
_HALF_BUT_SIGN = 0x7FFF


class Bits(NamedTuple):
    """The fixed bits of a block, read as one little-endian number.

    Those in `mask` are as in `value`, and the rest may be random.
    """

    mask: int
    value: int


# This gives the bits that make a block multiply each of its weights by a factor.
Scale = Callable[[float], Bits]


@dataclass(frozen=True)
class TensorType:
    name: str
    weights: int  # A block has this many weights.
    size: int  # A block has this many bytes.
    rms: float = 1  # This is the root mean square of random weights, at a scale of 1.
    scale: Scale | None = None  # Integers have none.


def _half_bits(number: float) -> int:
    """Return the bits of a positive half-precision float, which are never those of zero."""
    return int.from_bytes(struct.pack("<e", max(number, _LEAST_HALF)), "little")


def _half_at(offset: int) -> Scale:
    """Place the scale as a half at this byte. Its sign stays random, which centres lopsided codes."""

    def bits(scale: float) -> Bits:
        return Bits(_HALF_BUT_SIGN << 8 * offset, _half_bits(scale) << 8 * offset)

    return bits


def _with_minimum(offset: int, ratio: float) -> Scale:
    """Place the scale as a half at this byte, and a second half at the ratio that centres the weights."""

    def bits(scale: float) -> Bits:
        rounded = struct.unpack("<e", _half_bits(scale).to_bytes(2, "little"))[0]
        both = int.from_bytes(struct.pack("<ee", rounded, rounded * ratio), "little")
        return Bits(0xFFFFFFFF << 8 * offset, both << 8 * offset)

    return bits


def _in_nibbles(scale: float) -> Bits:
    """Spread the scale, as a half, over the upper nibbles of four bytes."""
    mask = 0
    value = 0
    for number, byte in enumerate((49, 51, 53, 55)):
        nibble = (_half_bits(scale) >> 4 * number) & 0xF
        mask |= 0xF << (8 * byte + 4)
        value |= nibble << (8 * byte + 4)
    return Bits(mask, value)


def _exponent(width: int, first_bit: int, bias: int) -> Scale:
    """Place the power of two that is nearest to the scale in an exponent of `width` bits."""

    def bits(scale: float) -> Bits:
        exponent = max(bias + round(math.log2(scale)), 1)
        return Bits((2**width - 1) << first_bit, exponent << first_bit)

    return bits


def _four_bytes(scale: float) -> Bits:
    """Repeat the scale in four unsigned floats of 4 and 3 bits, in which 0x40 stands for 1."""
    is_normal = scale >= 2**-7
    code = round(0x40 + 8 * math.log2(scale)) if is_normal else max(round(scale * 2**10), 1)
    return Bits(0xFFFFFFFF, code * 0x01010101)


_MANTISSA_RMS = 1.53

# The numbers and layouts are those of ggml-common.h, and each RMS was measured on random bytes.
TYPES = {
    0: TensorType("F32", 1, 4, _MANTISSA_RMS, _exponent(8, 23, 127)),
    1: TensorType("F16", 1, 2, _MANTISSA_RMS, _exponent(5, 10, 15)),
    2: TensorType("Q4_0", 32, 18, 4.6, _half_at(0)),
    3: TensorType("Q4_1", 32, 20, 4.6, _with_minimum(0, -7.5)),
    6: TensorType("Q5_0", 32, 22, 9.3, _half_at(0)),
    7: TensorType("Q5_1", 32, 24, 9.2, _with_minimum(0, -15.5)),
    8: TensorType("Q8_0", 32, 34, 74, _half_at(0)),
    10: TensorType("Q2_K", 256, 84, 13.9, _with_minimum(80, 1.5)),
    11: TensorType("Q3_K", 256, 110, 43, _half_at(108)),
    12: TensorType("Q4_K", 256, 144, 259, _with_minimum(0, 7.5)),
    13: TensorType("Q5_K", 256, 176, 527, _with_minimum(0, 15.5)),
    14: TensorType("Q6_K", 256, 210, 1360, _half_at(208)),
    16: TensorType("IQ2_XXS", 256, 66, 53, _half_at(0)),
    17: TensorType("IQ2_XS", 256, 74, 56, _half_at(0)),
    18: TensorType("IQ3_XXS", 256, 98, 143, _half_at(0)),
    19: TensorType("IQ1_S", 256, 50, 7.2, _half_at(0)),
    20: TensorType("IQ4_NL", 32, 18, 68, _half_at(0)),
    21: TensorType("IQ3_S", 256, 110, 140, _half_at(0)),
    22: TensorType("IQ2_S", 256, 82, 56, _half_at(0)),
    23: TensorType("IQ4_XS", 256, 136, 1250, _half_at(0)),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8, _MANTISSA_RMS, _exponent(11, 52, 1023)),
    29: TensorType("IQ1_M", 256, 56, 7.2, _in_nibbles),
    30: TensorType("BF16", 1, 2, _MANTISSA_RMS, _exponent(8, 7, 127)),
    34: TensorType("TQ1_0", 256, 54, 0.82, _half_at(52)),
    35: TensorType("TQ2_0", 256, 66, 1.2, _half_at(64)),
    39: TensorType("MXFP4", 32, 17, 5.9, _exponent(8, 0, 128)),
    40: TensorType("NVFP4", 64, 36, 5.9, _four_bytes),
    41: TensorType("Q1_0", 128, 18, 1, _half_at(0)),
    42: TensorType("Q2_0", 64, 18, 1.2, _half_at(0)),
}
TYPE_NUMBERS = {tensor_type.name: number for number, tensor_type in TYPES.items()}

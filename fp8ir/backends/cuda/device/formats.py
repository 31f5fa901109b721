"""Between a dtype's bits in memory and its value in a register.

A register holds every value in the dtype's wide type. Memory is moved as 32-bit words.
"""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from fp8ir.backends.cuda.device.arithmetic import extreme
from fp8ir.backends.cuda.device.scalar import F32, F64, I16, I32, I64, Number, Scalar, architecture, pure, scalar
from fp8ir.backends.cuda.device.staging import Fragment, each, staged
from fp8ir.ir import DType
from fp8ir.ir.target import ADA

_REGISTERS = {DType.f32: F32, DType.f64: F64, DType.i32: I32, DType.i64: I64}
_NATIVE_FP8 = (DType.e4m3, DType.e5m2)


def register_type(dtype: DType) -> ir.Type:
    return _REGISTERS[dtype.wide]


@staged
def convert(x: Fragment | Number, to: str, saturate: bool = False) -> Fragment:
    """Round once to a dtype."""
    dtype = DType[to]

    def rounded(value: Number) -> Scalar:
        if not isinstance(value, Scalar):
            value = scalar(value, I64)
        if dtype is dtype.wide:
            return scalar(value, register_type(dtype))
        if dtype is DType.bf16:  # with zero as the pair's low half, the word is the float32 already
            return encode([scalar(0, F32), value], dtype, saturate)[0].bits_as(F32)
        return decode(encode([value], dtype, saturate), dtype, 1)[0]

    return each(rounded, x)


@staged
def reinterpret(x: Fragment, dtype: str, to: str) -> Fragment:
    return each(lambda value: decode(encode([value], DType[dtype], False), DType[to], 1)[0], x)


def encode(values: Sequence[Scalar], dtype: DType, saturate: bool) -> list[Scalar]:
    """Round the values to the dtype, and pack them into words."""
    if dtype.itemsize == 8:
        wide = [scalar(value, register_type(dtype)).bits_as(I64) for value in values]
        return [scalar(bits >> shift, I32) for bits in wide for shift in (0, 32)]
    if dtype.itemsize == 4:
        return [scalar(value, register_type(dtype)).bits_as(I32) for value in values]
    bits = 8 * dtype.itemsize
    if not dtype.is_float:
        return _packed([_integer_code(value, dtype) for value in values], bits)
    floats = [_to_odd(value) for value in values]
    if dtype.is_fp8 and dtype not in _NATIVE_FP8:
        code = _power_code if dtype is DType.e8m0 else partial(_fnuz_code, dtype)
        return _packed([code(value, saturate) for value in floats], bits)
    pairs = list(zip(floats[::2], floats[1::2] or floats, strict=True))
    if not dtype.is_fp8:
        return [pure(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", I32, *pair) for pair in pairs]
    halves = [_fp8_pair(pair, dtype, saturate) for pair in pairs]
    if len(halves) == 1:
        return [scalar(halves[0], I32)]
    return [pure("mov.b32 $0, {$1, $2};", I32, *both) for both in zip(halves[::2], halves[1::2], strict=True)]


def decode(words: Sequence[Scalar], dtype: DType, count: int) -> list[Scalar]:
    """The first `count` values in the words."""
    kind = register_type(dtype)
    if dtype.itemsize == 8:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [pure("mov.b64 $0, {$1, $2};", I64, *pair).bits_as(kind) for pair in pairs]
    if dtype.itemsize == 4:
        return [word.bits_as(kind) for word in words]
    if dtype in _NATIVE_FP8 and architecture.get() >= ADA:
        halves = [scalar(words[index // 2] >> 16 * (index % 2), I16) for index in range((count + 1) // 2)]
        return decode([pure(f"cvt.rn.f16x2.{dtype}x2 $0, $1;", I32, half) for half in halves], DType.f16, count)
    bits = 8 * dtype.itemsize
    return [_field(words[index * bits // 32], index * bits % 32, dtype) for index in range(count)]


def _field(word: Scalar, shift: int, dtype: DType) -> Scalar:
    if dtype is DType.bf16:
        return (word & -0x10000 if shift else word << 16).bits_as(F32)
    if dtype is DType.f16:
        return pure("cvt.f32.f16 $0, $1;", F32, scalar(word >> shift, I16))
    if dtype in (DType.i8, DType.i16):
        return pure(f"bfe.s32 $0, $1, {shift}, {8 * dtype.itemsize};", I32, word)
    code = word >> shift & 0xFF
    if not dtype.is_float:
        return code
    if dtype is DType.e8m0:
        return code.differs(0xFF).select(code.differs(0).select((code << 23).bits_as(F32), 2.0**-127), float("nan"))
    if dtype is DType.e5m2:
        return _field(code << 8, 0, DType.f16)
    # Placed in a float32's exponent and fraction, the code is off by a power of two, subnormals included.
    placed = ((code & 0x80) << 24 | (code & 0x7F) << 23 - dtype.format.fraction_bits).bits_as(F32)
    is_number = (code & 0x7F).differs(0x7F) if dtype.format.has_negative_zero else code.differs(0x80)
    return is_number.select(placed * 2.0 ** (127 - dtype.format.bias), float("nan"))


def _packed(codes: Sequence[Scalar], bits: int) -> list[Scalar]:
    words = []
    for start in range(0, len(codes), 32 // bits):
        word = codes[start]
        for index, code in enumerate(codes[start + 1 : start + 32 // bits], 1):
            word |= code << index * bits
        words.append(word)
    return words


def _integer_code(value: Scalar, dtype: DType) -> Scalar:
    return value.differs(0) if dtype is DType.i1 else scalar(value, I32) & (1 << 8 * dtype.itemsize) - 1


def _to_odd(value: Scalar) -> Scalar:
    """A float32 that any narrower format rounds as it would the value: truncated, with a sticky last bit."""
    if value.type == F32:
        return value
    truncated = pure(f"cvt.rz.f32.{value.ptx} $0, $1;", F32, value)
    return (truncated.bits_as(I32) | scalar(truncated, value.type).differs(value)).bits_as(F32)


def _fp8_pair(pair: tuple[Scalar, Scalar], dtype: DType, saturate: bool) -> Scalar:
    if architecture.get() >= ADA:
        codes = pure(f"cvt.rn.satfinite.{dtype}x2.f32 $0, $2, $1;", I16, *pair)
    else:
        codes = scalar(_packed([_saturated_code(dtype, value) for value in pair], 8)[0], I16)
    if saturate:
        return codes
    # The code after the largest is the one for overflow, in both formats.
    low, high = (abs(value) > 464.0 if dtype is DType.e4m3 else abs(value) >= 61440.0 for value in pair)
    return codes + scalar(low | high << 8, I16)


def _power_code(value: Scalar, saturate: bool) -> Scalar:
    bits = (extreme("min", abs(value), scalar(2.0**127, F32)) if saturate else abs(value)).bits_as(I32)
    code = (bits + (1 << 22) - (bits < 1 << 23)) >> 23  # 2^-127, a subnormal, looks like a tie but is code 0
    return (code <= 0xFF).select(code, 0xFF)


def _saturated_code(dtype: DType, value: Scalar) -> Scalar:
    """What the conversion of the GPUs with FP8 gives."""
    return value.equals(value).select(_magnitude_code(dtype, value, True) | _sign_code(value), 0x7F)


def _fnuz_code(dtype: DType, value: Scalar, saturate: bool) -> Scalar:
    code = _magnitude_code(dtype, value, saturate)
    return (code <= 0x7F).select(code.differs(0).select(code | _sign_code(value), 0), 0x80)


def _sign_code(value: Scalar) -> Scalar:
    return value.bits_as(I32) >> 24 & 0x80


def _magnitude_code(dtype: DType, value: Scalar, saturate: bool) -> Scalar:
    """Past seven bits for NaN, and for what is too large."""
    fraction_bits, bias, largest = dtype.format[:3]
    size = extreme("min", abs(value), scalar(largest, F32)) if saturate else abs(value)
    bits, dropped = size.bits_as(I32), 23 - fraction_bits
    normal = (bits + ((bias - 127) << 23) + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
    shifter = scalar(2.0 ** (1 - bias + dropped), F32)  # adding it leaves a subnormal's code in the last bits
    return (size < 2.0 ** (1 - bias)).select((size + shifter).bits_as(I32) - shifter.bits_as(I32), normal)

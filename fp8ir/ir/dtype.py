"""Element types."""

import math
from enum import Enum
from typing import NamedTuple


class FloatFormat(NamedTuple):
    fraction_bits: int
    bias: int
    largest: float
    has_infinity: bool = True
    has_negative_zero: bool = True  # without it, that code is the only NaN


class DType(Enum):
    """A member's name is its spelling in the text form; `library_name` is what torch and ml_dtypes call it."""

    f64 = ("float64", 8, FloatFormat(52, 1023, 1.7976931348623157e308))
    f32 = ("float32", 4, FloatFormat(23, 127, 3.4028234663852886e38))
    bf16 = ("bfloat16", 2, FloatFormat(7, 127, 3.3895313892515355e38))
    f16 = ("float16", 2, FloatFormat(10, 15, 65504.0))
    e4m3 = ("float8_e4m3fn", 1, FloatFormat(3, 7, 448.0, has_infinity=False))
    e5m2 = ("float8_e5m2", 1, FloatFormat(2, 15, 57344.0))
    e4m3fnuz = ("float8_e4m3fnuz", 1, FloatFormat(3, 8, 240.0, has_infinity=False, has_negative_zero=False))
    e5m2fnuz = ("float8_e5m2fnuz", 1, FloatFormat(2, 16, 57344.0, has_infinity=False, has_negative_zero=False))
    e8m0 = ("float8_e8m0fnu", 1, FloatFormat(0, 127, 2.0**127, has_infinity=False, has_negative_zero=False))
    i64 = ("int64", 8, None)
    i32 = ("int32", 4, None)
    i16 = ("int16", 2, None)
    i8 = ("int8", 1, None)
    u8 = ("uint8", 1, None)
    i1 = ("bool", 1, None)

    def __init__(self, library_name: str, itemsize: int, float_format: FloatFormat | None) -> None:
        self.library_name, self.itemsize, self._format = library_name, itemsize, float_format
        self.is_float = float_format is not None
        self.is_fp8 = self.is_float and itemsize == 1
        self.is_code = self.is_fp8 and self.format.fraction_bits > 0
        """Whether it is an FP8 format for values. e8m0 holds only scales."""

    @property
    def format(self) -> FloatFormat:
        if self._format is None:
            raise TypeError(f"{self} is not a floating-point type")
        return self._format

    @property
    def wide(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        if self.itemsize == 8:
            return self
        return DType.f32 if self.is_float else DType.i32

    @property
    def bits(self) -> "DType":
        """An integer type of the same size, as which its values are moved unchanged."""
        return {1: DType.u8, 2: DType.i16, 4: DType.i32, 8: DType.i64}[self.itemsize]

    def holds(self, other: "DType") -> bool:
        """Whether every value of `other` is exactly a value of this type."""
        if self is other or other is DType.i1:
            return self is other or self is not DType.e8m0  # which has no zero
        if self.is_float and not other.is_float:
            return self.format.fraction_bits + 1 >= 8 * other.itemsize
        in_range = not (self.is_float and other.is_float) or self.format.largest >= other.format.largest
        return self.is_float == other.is_float and self.itemsize > other.itemsize and in_range

    def round(self, value: float) -> float:
        """The value of a constant: the nearest float, with ties to even, or the wrapped integer."""
        if self is DType.i1:
            return int(value != 0)
        if not self.is_float:
            least = 0 if self is DType.u8 else -(1 << 8 * self.itemsize - 1)
            return (int(value) - least) % (1 << 8 * self.itemsize) + least
        if self is DType.f64 or not math.isfinite(value):
            return float(value)
        ulp = 2.0 ** (max(math.frexp(value)[1] - 1, 1 - self.format.bias) - self.format.fraction_bits)
        nearest = abs(round(value / ulp) * ulp)
        return math.copysign(nearest if nearest <= self.format.largest else math.inf, value)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__

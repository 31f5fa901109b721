"""Whole models in FP8: the layers, and the conversion to them."""

from fp8ir.models.convert import converted_share, quantize_model
from fp8ir.models.experts import Fp8Experts, Fp8GroupedLinear
from fp8ir.models.inductor import teach_inductor
from fp8ir.models.linear import Fp8Linear
from fp8ir.models.scheme import Scheme

__all__ = ["Fp8Experts", "Fp8GroupedLinear", "Fp8Linear", "Scheme", "converted_share", "quantize_model"]

teach_inductor()

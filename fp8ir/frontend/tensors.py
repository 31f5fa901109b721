"""PyTorch's tensors in the IR's terms."""

from collections.abc import Sequence

import torch

from fp8ir.frontend.errors import Untraceable
from fp8ir.ir import DType, Param, TensorType
from fp8ir.ir.errors import current_location
from fp8ir.ir.size import evaluate
from fp8ir.ir.types import ALIGNED, format_shape

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.library_name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
CODE_DTYPES = tuple(theirs for ours, theirs in TORCH_DTYPES.items() if ours.is_code)
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise Untraceable(f"the IR has no {dtype}. Cast outside the compiled function.", current_location())
    return _DTYPES[dtype]


def brief(tensor: torch.Tensor) -> str:
    return f"{_DTYPES.get(tensor.dtype, tensor.dtype)}{format_shape(tensor.shape)}"


def alignment(tensor: torch.Tensor) -> int:
    offset = tensor.data_ptr() % ALIGNED
    return offset & -offset or ALIGNED


def sizes_of(params: Sequence[Param], tensors: Sequence[torch.Tensor]) -> dict[str, int]:
    """Each symbol's value, from the first axis whose length it is."""
    sizes: dict[str, int] = {}
    for param, tensor in zip(params, tensors, strict=True):
        for size, length in zip(param.shape, tensor.shape, strict=False):
            if str(size).isidentifier():
                sizes.setdefault(str(size), length)
    return sizes


def has_shape(tensor: torch.Tensor, declared: TensorType, sizes: dict[str, int]) -> bool:
    shape = tuple(evaluate(size, sizes) for size in declared.shape)
    return tensor.dtype == TORCH_DTYPES[declared.dtype] and tensor.shape == shape


def has_layout(tensor: torch.Tensor, declared: TensorType, sizes: dict[str, int]) -> bool:
    axes = zip(tensor.shape, tensor.stride(), declared.strides, strict=True)
    fits = all(length == 1 or stride == evaluate(wanted, sizes) for length, stride, wanted in axes)
    return tensor.numel() == 0 or (fits and alignment(tensor) >= declared.layout.align)

"""FP8 layers under plain `torch.compile`. Inductor would call each of `torch.ops.fp8ir` as it runs eagerly.

Instead it fuses the casts and scales as its own ops, and leaves each matmul to the `torch` backend.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition

from fp8ir import compiled
from fp8ir.frontend import library

_lowered_matmul = compiled.compile(lambda *operands: library.matmul(*operands), backend="torch")


@torch.library.custom_op("fp8ir::lowered_matmul", mutates_args=())
def _matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    block_a: list[int],
    block_b: list[int],
    ends: Tensor | None,
    fast: bool,
) -> Tensor:
    product: Tensor = _lowered_matmul(a, b, scale_a, scale_b, block_a, block_b, ends, fast)
    return product.contiguous()


def teach_inductor() -> None:
    _matmul.register_fake(library.matmul)
    table: Any = decomposition.decompositions
    table |= {op: library.PLAIN_PYTORCH[op] for op in (library.cast, library.block_amax, library.spread)}
    table[library.matmul] = _matmul
    decomposition.fast_random_decomps.cache_clear()  # a copy of the table

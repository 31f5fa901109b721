"""What a backend needs, as a value that the passes read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fp8ir.ir.dtype import DType
from fp8ir.ir.ops import Matmul
from fp8ir.ir.size import CALLS, Call, Size, common_factor, evaluate, product, symbol, symbols, terms
from fp8ir.ir.types import ALIGNED

AMPERE = (8, 0)
"""The first architecture with bf16."""
ADA = (8, 9)
"""The first with FP8."""
HOPPER = (9, 0)
"""The first with clusters and with kernels that overlap, and the one whose matmuls are generated."""
RANGE_ENDS = (1, 16, 32, 64, 128, 512, 2048)
MANY = 16384
"""Stands for every count past the last range."""
K_INSTRUCTION = 32
"""The products that a tensor-core instruction sums, and so the shortest block along K that a scale can have."""
K_STEP = 128
"""The products in a promoted sum. Kernels load K in such steps, and split it between them."""
WEIGHT_ROWS = 64
"""The columns of a result that a block of the few-rows kernel computes."""
MOST_GROUPS = 4096
FEW_ROWS = 128
"""Up to this many, a matmul is bound by reading its weights."""


def most_rings(matmul: Matmul, panels: int, rows: int) -> int:
    """Into how many ranges a block of the few-rows kernel can split K. Each needs a warpgroup, and room for tokens."""
    return 2 if panels == 1 and rows * matmul.a.dtype.itemsize <= FEW_ROWS else 1


class SizeRanges:
    """Tells a plan which range a symbolic size lies in, and remembers what it told.

    The plan then serves every call for which the answers are the same. A symbol with no value counts as many.
    """

    def __init__(self, values: Mapping[str, int] | None = None) -> None:
        self._values = dict(values or {})
        self._answers: dict[Size, int] = {}
        self._divisible: dict[str, bool] = {}

    def typical(self, size: Size) -> int:
        """A literal size itself, else the end of its range. Below `MANY`, that is an upper bound.

        Multiples of one size share its ranges, so that they add no plans.
        """
        if isinstance(size, int):
            return size
        factor = common_factor(size)
        return factor * self._answers.setdefault(size // factor, _range_end(size // factor, self._values))

    def rough(self, size: Size) -> int:
        """Like `typical`, for choices that any value may get: sizes derived from one share its ranges."""
        return _generous(size, self.typical)

    def multiple(self, name: str) -> int:
        """`ALIGNED` if that divides the symbol, else 1. Ask only of inner sizes, as each answer is a plan."""
        return ALIGNED if self._divisible.setdefault(name, self._values.get(name, 0) % ALIGNED == 0) else 1

    def estimate(self, size: Size) -> int:
        """A rough value that is the same for every plan."""
        return _generous(size, lambda tokens: evaluate(tokens, dict.fromkeys(symbols(tokens), RANGE_ENDS[-1])))

    def hold_for(self, values: Mapping[str, int]) -> bool:
        in_range = all(_range_end(size, values) == end for size, end in self._answers.items())
        return in_range and all((values[name] % ALIGNED == 0) == was for name, was in self._divisible.items())


def _generous(size: Size, count: Callable[[Size], int]) -> int:
    """A size's value for these counts of tokens, with nothing taken away, so that a symbolic one is never zero."""
    if isinstance(size, int):
        return size
    total = 0
    for atoms, factor in terms(size):
        value = max(factor, 0) * count(product(symbol(atom.name) for atom in atoms if not isinstance(atom, Call)))
        for call in (atom for atom in atoms if isinstance(atom, Call)):
            left, right = _generous(call.left, count), _generous(call.right, count)
            value *= right if call.op == "%" else evaluate(CALLS[call.op](left, right), {})
        total += value
    return max(total, 1)


def _range_end(size: Size, values: Mapping[str, int]) -> int:
    count = evaluate(size, dict.fromkeys(symbols(size), MANY) | dict(values))
    return next((end for end in RANGE_ENDS if count <= end), MANY)


@dataclass(frozen=True)
class Target:
    passes: tuple[str, ...]
    """The pipeline, by name."""
    generated_formats: frozenset[DType] = frozenset()
    """The operand formats of the matmuls that the backend generates itself; PyTorch runs the others."""
    operand_align: int = 1
    """Bytes to which those operands' rows are aligned. K is their innermost axis."""
    arch: tuple[int, int] = HOPPER
    sm_count: int = 132
    sizes: SizeRanges = field(default_factory=SizeRanges, compare=False)

    def generates(self, matmul: Matmul) -> bool:
        formats = {matmul.a.dtype, matmul.b.dtype}
        groups = 0 if matmul.ends is None else matmul.ends.type.numel
        whole_instructions = all(length % K_INSTRUCTION == 0 for length in matmul.k_blocks)
        few_groups = isinstance(groups, int) and groups <= MOST_GROUPS
        return formats <= self.generated_formats and matmul.type.rank <= 3 and whole_instructions and few_groups

"""How large a program may be. Past these it is refused at once, rather than left to fill the memory or the stack."""

from fp8ir.ir.size import Call, Size, memoized, terms

MOST_TEXT = 64 << 20
"""Characters of IR text: about half a million ops."""
MOST_MLIR = 8 << 30
"""Bytes of a module, which holds its weights, and of those weights."""
MOST_MLIR_BRACKETS = 500
MOST_PIPED = 1 << 30
"""Bytes of standard input, which may be either."""
MOST_NESTING = 32
"""Of the divisions, remainders, mins and maxes in a size."""
MOST_BRACKETS = 100
"""Open at once. Each level of a size prints with two."""
MOST_AXES = 64
MOST_BYTES = 1 << 60
"""Of a tensor, gaps included, so that every offset fits in 64 bits."""
MOST_IN_A_BLOCK = 1 << 31
"""Along one axis. A kernel walks the whole of a partial block."""
MOST_FACTORS = 128
MOST_SIZE_TEXT = 1 << 16
"""Characters of a size, multiplied out."""
MOST_DIGITS = 308
"""Of a whole number, so that each can become a float."""


@memoized
def size_excess(size: Size) -> str | None:
    """Which limit a size passes, if any."""
    if any(abs(factor) >= 10**MOST_DIGITS for _, factor in terms(size)):
        return f"a whole number has at most {MOST_DIGITS} digits. Write it as a float."
    if any(len(atoms) > MOST_FACTORS for atoms, _ in terms(size)) or len(str(size)) > MOST_SIZE_TEXT:
        return f"a size multiplies out to at most {MOST_SIZE_TEXT:,} characters, in products of {MOST_FACTORS}. {_FIX}"
    if _nesting(size) > MOST_NESTING:
        return f"a size nests at most {MOST_NESTING} of //, %, min and max. {_FIX}"
    return None


@memoized
def _nesting(size: Size) -> int:
    calls = (atom for atoms, _ in terms(size) for atom in atoms if isinstance(atom, Call))
    return max((1 + max(_nesting(call.left), _nesting(call.right)) for call in calls), default=0)


_FIX = "Use literal sizes."

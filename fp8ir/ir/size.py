"""Integer expressions: symbolic sizes, and the indices that fusion pushes through them.

A `Size` is an int or a polynomial in normal form, so `==` decides what algebra can. Every symbol is
non-negative. `str()` of a size is a Python expression.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar, cast

from fp8ir.ir.errors import Fp8irError

MOST_TERMS = 4096

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def memoized(function: FunctionT) -> FunctionT:
    """For pure functions: a model has thousands of nodes, but few distinct sizes, types and names."""
    return cast(FunctionT, lru_cache(maxsize=1 << 14, typed=True)(function))


@dataclass(frozen=True)
class Symbol:
    """A token count, or with a `bound`, an index that stays below it."""

    name: str
    bound: Size | None = None
    nonnegative = True

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """An operation that a polynomial cannot express: `//`, `%`, `min` or `max`."""

    op: str
    left: Size
    right: Size

    @cached_property
    def nonnegative(self) -> bool:
        left, right = _nonnegative(self.left), _nonnegative(self.right)
        return {"%": right, "max": left or right}.get(self.op, left and right)

    def __str__(self) -> str:
        if self.op.isalpha():
            return f"{self.op}({self.left}, {self.right})"
        left, right = (text if text.isalnum() else f"({text})" for text in map(str, (self.left, self.right)))
        return f"({left} {self.op} {right})"


Monomial: TypeAlias = tuple[Symbol | Call, ...]


@dataclass(frozen=True, repr=False)
class Expr:
    """A sum of products that is not a constant. Build one from `symbol` with Python's operators."""

    terms: tuple[tuple[Monomial, int], ...]

    @memoized
    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *terms(other)])

    @memoized
    def __mul__(self, other: Size) -> Size:
        if len(self.terms) * len(terms(other)) > MOST_TERMS:
            raise Fp8irError(f"a product of sizes has at most {MOST_TERMS:,} terms. Use literal sizes.")
        return _collect((tuple(sorted(a + b, key=str)), i * j) for a, i in self.terms for b, j in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divmod(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divmod(other, self)[1]

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.terms,)  # another process hashes names differently

    @cached_property
    def _text(self) -> str:
        parts = []
        for atoms, factor in self.terms:
            factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms) + [str(atom) for atom in atoms]
            parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else f"0 {text}"

    def __repr__(self) -> str:
        return self._text


Size: TypeAlias = int | Expr
SizeT = TypeVar("SizeT", int, Size)


@memoized
def symbol(name: str, bound: Size | None = None) -> Size:
    return 0 if bound == 1 else _atom(Symbol(name, bound))


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),) * (size != 0)


def total(sizes: Iterable[Size]) -> Size:
    """Like `sum`, which would sort the terms again for each size."""
    return _collect(term for size in sizes for term in terms(size))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def running_totals(sizes: Iterable[Size]) -> list[Size]:
    """Where each of these starts if they are laid end to end, and then where the last ends."""
    totals: list[Size] = [0]
    for size in sizes:
        totals.append(totals[-1] + size)
    return totals


def ceil_div(size: SizeT, divisor: SizeT) -> SizeT:
    return (size + divisor - 1) // divisor


def round_up(size: SizeT, multiple: SizeT) -> SizeT:
    return ceil_div(size, multiple) * multiple


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _atom(Call("min", a, b))


def maximum(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _atom(Call("max", a, b))


@memoized
def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for every value of the symbols. False also means "not provable"."""
    return _nonnegative(b - a) or (_nonnegative(a) and _nonnegative(b - _largest(a)))


def common_factor(size: Size) -> int:
    """The largest integer known to divide the size; 0 for the size 0."""
    return math.gcd(*(factor for _, factor in terms(size)))


@memoized
def symbols(size: Size) -> frozenset[str]:
    found: set[str] = set()
    for atoms, _ in terms(size):
        for atom in atoms:
            found |= {atom.name} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
    return frozenset(found)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the named symbols; the others stay."""

    def replaced(atom: Symbol | Call) -> Size:
        if isinstance(atom, Symbol):
            return values[atom.name] if atom.name in values else _atom(atom)
        return CALLS[atom.op](substitute(atom.left, values), substitute(atom.right, values))

    return size if isinstance(size, int) else _map_atoms(size, replaced)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    if not isinstance(result, int):
        raise KeyError(f"no value for {', '.join(sorted(symbols(result)))}")
    return result


@memoized
def recombine(size: Size) -> Size:
    """x // d * d + x % d -> x, one remainder at a time. One that does not cancel stays, as it shows its bound."""
    for atoms, _ in terms(size):
        for atom in atoms:
            if isinstance(atom, Call) and atom.op == "%":
                opened = _open_remainder(size, atom)
                if len(_calls(opened)) < len(_calls(size)) and _calls(opened).isdisjoint(
                    _calls(atom.left // atom.right)
                ):
                    return recombine(opened)
    return size


CALLS: dict[str, Callable[[Size, Size], Size]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def _atom(atom: Symbol | Call) -> Expr:
    return Expr((((atom,), 1),))


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, factor in parts:
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return sums.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (not term[0], term[1] < 0, [str(atom) for atom in term[0]]))))


def _map_atoms(size: Size, change: Callable[[Symbol | Call], Size]) -> Size:
    return total(product(map(change, atoms)) * factor for atoms, factor in terms(size))


def _open_remainder(size: Size, remainder: Call) -> Size:
    opened = remainder.left - remainder.left // remainder.right * remainder.right
    return _map_atoms(size, lambda atom: opened if atom == remainder else _atom(atom))


def _calls(size: Size) -> set[Call]:
    return {atom for atoms, _ in terms(size) for atom in atoms if isinstance(atom, Call)}


def _nonnegative(size: Size) -> bool:
    return all(factor >= 0 and all(atom.nonnegative for atom in atoms) for atoms, factor in terms(size))


@memoized
def _largest(size: Size) -> Size:
    """An upper bound of a sum with no negative term, free of bounded symbols where it can be."""

    def largest(atom: Symbol | Call) -> Size:
        match atom:
            case Symbol(_, bound) if bound is not None:
                return bound - 1
            case Call("%", _, divisor):
                return divisor - 1
            case Call("//", left, divisor) if _nonnegative(left):
                whole, rest = _split(_largest(left) + 1, divisor)
                return whole - 1 if rest == 0 else _largest(left) // divisor
        return _atom(atom)

    return _map_atoms(size, largest)


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """(whole, rest) with size = whole * divisor + rest, taking out the terms that the divisor divides."""
    if len(terms(divisor)) != 1:
        times, _ = _split(size, _collect([max(terms(divisor), key=lambda term: len(term[0]))]))
        rest = size - times * divisor
        return (times, rest) if len(terms(rest)) < len(terms(size)) else (0, size)
    [(below, step)] = terms(divisor)
    whole = []
    for atoms, factor in terms(size):
        if (factor % step == 0 or not atoms) and all(atoms.count(atom) >= below.count(atom) for atom in below):
            left = list(atoms)
            for atom in below:
                left.remove(atom)
            whole.append((tuple(left), factor // step))
    quotient = _collect(whole)
    return quotient, size - quotient * divisor


@memoized
def _divmod(size: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        raise ZeroDivisionError(f"{size} is divided by zero")
    whole, rest = _split(size, divisor)
    if not _nonnegative(rest):  # kept whole, so that no operand of a division is ever negative
        return _atom(Call("//", size, divisor)), _atom(Call("%", size, divisor))
    if rest == 0 or at_most(rest + 1, divisor):
        return whole, rest
    # (g*high + low) // (g*d) is high // d when low < g: this separates a vector's lane from its address.
    for g in sorted({math.gcd(factor, common_factor(divisor)) for _, factor in terms(rest)} - {1}, reverse=True):
        high, low = _split(rest, g)
        if at_most(low + 1, g):
            return whole + high // (divisor // g), high % (divisor // g) * g + low
    remainder = _atom(Call("%", rest, divisor))
    match terms(rest):
        case [((Call("//", inner, first),), 1)] | [((Call("//", inner, first),), 1), ((), _)]:
            return whole + (inner + dict(terms(rest)).get((), 0) * first) // (first * divisor), remainder
    return whole + _atom(Call("//", rest, divisor)), remainder

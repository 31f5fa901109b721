"""A program under construction. Each step runs eagerly as it is added, so the next can be chosen to fit its result."""

import math

import torch

from tests.fuzz.inputs import CODES, FLOATS, INTEGERS, LAYOUTS, Input
from tests.fuzz.program import Evaluation, Step, Undecided

SIZES = (4, 1, 2, 3, 5, 8, 16, 17, 24, 32, 33, 64, 96, 128, 130, 256, 272, 520, 1024, 2100, 8200, 70000)


class Builder:
    def __init__(self, rng, device, most_elements):
        self.rng, self.most_elements = rng, most_elements
        self.lines, self._evaluation = {}, Evaluation(device)

    def __getitem__(self, name):
        return self._evaluation.values[name].value

    def is_exact(self, name):
        return self._evaluation.values[name].is_exact

    def pick(self, *options):
        return self.rng.choice(options)

    def one_in(self, count):
        return self.rng.randrange(count) == count - 1

    def size(self, others=1):
        """A size that leaves room for this many elements along the other axes."""
        fitting = [size for size in SIZES if size * others <= self.most_elements] or [1]
        return 0 if self.one_in(80) else self.pick(*fitting)

    def shape(self, rank):
        sizes = []
        for axis in range(rank):
            sizes.append(self.size(max(1, math.prod(sizes)) * 4 ** (rank - 1 - axis)))
        return tuple(sizes[::-1] if self.one_in(2) else sizes)

    def axis(self, x):
        if not self[x].dim():
            raise Undecided
        return self.pick(-1, *range(-self[x].dim(), self[x].dim()))

    def input(self, shape, dtype=None, values=None):
        dtype = dtype or self.pick(*self.pick(FLOATS, FLOATS, FLOATS, FLOATS, CODES, INTEGERS))
        kinds = ("small", "normal", "special", "wide", "small") if dtype.is_floating_point else ("small", "bits")
        if math.prod(shape) > 4 * self.most_elements:
            raise Undecided
        return self._add(Input(tuple(shape), dtype, values or self.pick(*kinds), self.pick(*LAYOUTS), len(self.lines)))

    def step(self, code, *operands, **judged):
        name = self._add(Step(code, operands, **judged))
        if self[name].numel() > 4 * self.most_elements:
            del self.lines[name]
            raise Undecided
        return name

    def _add(self, line):
        name = f"{'a' if isinstance(line, Input) else 'v'}{len(self.lines)}"
        self._evaluation.add(name, line)
        self.lines[name] = line
        return name

    def number(self, x):
        """PyTorch does no arithmetic on FP8."""
        is_fp8 = self[x].is_floating_point() and self[x].itemsize == 1
        return self.step(f"{{0}}.to({self.pick(*FLOATS)})", x) if is_fp8 else x

    def real(self, x):
        return self.number(x) if self[x].is_floating_point() else self.step("{0}.float()", x)

    def partner(self, x, dtype=None):
        """An earlier value or a new argument that broadcasts against `x`."""
        shape = self[x].shape
        fitting = [
            name
            for name in self.lines
            if self.is_exact(name) and dtype in (None, self[name].dtype) and _broadcasts(self[name].shape, shape)
        ]
        if fitting and not self.one_in(2):
            return self.number(self.pick(*fitting))
        sizes = [1 if self.one_in(3) else size for size in shape][self.pick(0, *range(len(shape) + 1)) :]
        return self.number(self.input(sizes, dtype or (None if self.one_in(2) else self[x].dtype)))


def _broadcasts(shape, other):
    return all(1 in sizes or len(set(sizes)) == 1 for sizes in zip(shape[::-1], other[::-1], strict=False))


def quantum(x):
    """The largest power of two that divides every finite element."""
    fraction, exponent = torch.frexp(x[x.isfinite() & (x != 0)])
    whole = (fraction * 2**53).long()
    return ((whole & -whole) * 2.0 ** (exponent.double() - 53)).min().item() if whole.numel() else 1.0


def magnitude(x):
    return x.abs().nan_to_num(0, 0)


def is_moderate(*tensors, limit=1e15):
    """Whether a sum overflows may depend on its order."""
    return all((magnitude(x) < limit).all() for x in tensors)

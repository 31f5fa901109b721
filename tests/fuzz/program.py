"""A straight-line PyTorch program, and the results that the numerics contract allows it.

Most steps have one right answer, which eager PyTorch gives. A sum or a transcendental function has a range: its value
in float64, give or take the contract's slack, rounded to its type. A later step may read it only if that range is a
single value, as it is when a sum is exact. So every op is judged on equal inputs, however long the program.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8ir import Fp8irError, ops
from fp8ir.frontend import library
from tests.cases.harness import PlainScaledMM
from tests.fuzz.inputs import F32, F64, Input

_SCOPE = {"torch": torch, "F": F, "ops": ops, "inf": torch.inf, "nan": torch.nan, "library": library}


class Undecided(Exception):
    """PyTorch refuses the step, or the contract does not say what it gives on these values."""


class Step(NamedTuple):
    """`code` has {0}, {1} and so on for its operands. `only_if` and `slack` take their values, in float64."""

    code: str
    operands: tuple[str, ...]
    only_if: Callable | None = None
    slack: Callable | None = None
    """The error allowed, in units of the wide type's epsilon. Its first argument is the ideal result."""
    ideal: Callable | None = None
    """Gives the ideal result, if `code` on float64 operands does not."""
    keeps_zero_signs: bool = True
    reads_zero_signs: bool = False
    monotonic: bool = False
    """Such a step may read a range."""
    writes: bool = False


class Expected(NamedTuple):
    value: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor
    zero_signs: bool = True

    @property
    def is_exact(self):
        return self.low is self.high

    def allows(self, got):
        """Element by element."""
        got, low, high = (x.double() if x.is_floating_point() else x for x in (got, self.low, self.high))
        inside = (low <= got) & (got <= high)
        if not got.is_floating_point():
            return inside
        if self.zero_signs:
            inside &= got.signbit() == low.signbit()
        return inside | (got.isnan() & low.isnan())


class Evaluation:
    """Steps run eagerly, one at a time."""

    def __init__(self, device):
        self.device, self.values = device, {}

    def add(self, name, line):
        if isinstance(line, Input):
            tensor = line.make(self.device)
            self.values[name] = Expected(tensor, tensor, tensor)
            return
        operands = [self.values[operand] for operand in line.operands]
        tensors = [operand.value for operand in operands]
        signs = all(operand.zero_signs or not _has_zero(operand.value) for operand in operands)
        readable = line.monotonic or all(operand.is_exact for operand in operands)
        if not readable or (line.reads_zero_signs and not signs):
            raise Undecided
        if line.only_if and not line.only_if(*(x.double() for x in tensors)):
            raise Undecided
        if line.writes and _is_expanded(tensors[0]):
            raise Undecided
        low = high = value = _run(line.code, tensors)
        if line.slack:
            low, high = _bounds(line, value, [x.double() for x in tensors])
        elif line.monotonic:
            low, high = _run(line.code, [x.low for x in operands]), _run(line.code, [x.high for x in operands])
        found = Expected(value, low, high, signs and line.keeps_zero_signs and low is high)
        if not found.is_exact:
            if not found.allows(value).all():  # eager itself overflows or rounds on the way
                raise Undecided
            if ((low == high) | low.isnan()).all():
                found = found._replace(low=value, high=value)
        if line.writes and not found.zero_signs:
            self.values = {other: known._replace(zero_signs=False) for other, known in self.values.items()}
        self.values[name] = found


def _is_expanded(tensor):
    """Whether its memory may stand for several elements. A function that writes to it is not compiled."""
    return 0 in tensor.stride() or (tensor._is_view() and 0 in tensor._base.stride())


def _has_zero(tensor):
    return tensor.is_floating_point() and bool((tensor.double() == 0).any())


def _run(code, tensors):
    names = [f"x{index}" for index in range(len(tensors))]
    try:
        with PlainScaledMM():
            return eval(code.format(*names), _SCOPE | dict(zip(names, tensors, strict=True)))
    except (RuntimeError, IndexError, TypeError, ValueError, Fp8irError) as error:
        raise Undecided from error


def _bounds(step, value, operands):
    ideal = step.ideal(*operands) if step.ideal else _run(step.code, operands)
    wide = F64 if value.dtype is F64 else F32
    units, form = torch.as_tensor(step.slack(ideal, *operands), device=ideal.device), torch.finfo(wide)
    slack = torch.where(ideal.isfinite() & (units != 0), (units + 4 * form.tiny) * form.eps, 0).nan_to_num(0)
    return [(ideal + sign * slack).to(wide).to(value.dtype) for sign in (-1, 1)]


class Program(NamedTuple):
    lines: dict[str, Input | Step]
    results: tuple[str, ...]
    options: dict

    @property
    def inputs(self):
        return {name: line for name, line in self.lines.items() if isinstance(line, Input)}

    @property
    def source(self):
        steps = [(name, line) for name, line in self.lines.items() if isinstance(line, Step)]
        body = [f"{name} = {step.code.format(*step.operands)}" for name, step in steps]
        return "\n    ".join([f"def fn({', '.join(self.inputs)}):", *body, f"return [{', '.join(self.results)}]"])

    def function(self):
        exec(self.source, scope := dict(_SCOPE))
        return scope["fn"]

    def arguments(self, device):
        return [line.make(device) for line in self.inputs.values()]

    def expected(self, device):
        """The results, and then the arguments as the call leaves them."""
        evaluation = Evaluation(device)
        try:
            for name, line in self.lines.items():
                evaluation.add(name, line)
        except RuntimeError as error:  # at another token count, a step's ideal may not fit its operands
            raise Undecided from error
        return [evaluation.values[name] for name in (*self.results, *self.inputs)]

    def resized(self, old, new):
        """The same function on arguments that have another token count."""

        def changed(line):
            return line._replace(shape=tuple(new if size == old else size for size in line.shape))

        return self._replace(lines=self.lines | {name: changed(line) for name, line in self.inputs.items()})

    def __repr__(self):
        made = [f"{name} = Input{tuple(line)}.make(device)" for name, line in self.inputs.items()]
        call = f"fp8ir.compile(fn, backend, **{self.options})({', '.join(self.inputs)})"
        return "\n".join(["", self.source, *made, call])

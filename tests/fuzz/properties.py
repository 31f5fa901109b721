"""What holds for every program."""

import warnings
from contextlib import suppress
from dataclasses import replace

import torch

import fp8ir
from fp8ir import backends
from fp8ir.backends import cuda
from fp8ir.ir import SizeRanges, specialize
from fp8ir.ir.size import evaluate
from fp8ir.passes import each_pass
from tests.fuzz.program import Undecided

OTHER_COUNTS = (1, 2, 7, 16, 40, 129)


def check(program, names, device="cpu"):
    """The first backend compiles the function. The others take its trace, by way of the text form."""
    expected = program.expected(device)
    fast = fp8ir.compile(program.function(), backend=names[0], **program.options)
    _check_call(names[0], fast, program, expected, device)
    executable, sizes, _ = fast.sized(*program.arguments(device))
    graph = _round_trip(executable.graph)
    for name in names[1:]:
        _check_call(name, fp8ir.compile(graph, name, frozen=program.options["frozen"]), program, expected, device)
    if device == "cpu":
        _check_passes(graph, sizes, program, expected)
    _check_another_count(names[0], fast, program, device)


def _check_passes(graph, sizes, program, expected):
    """The interpreter after each pass of the longest pipeline, and then the kernels' source."""
    if any(evaluate(tensor.numel, sizes) == 0 for node in graph.nodes for tensor in node.types):
        graph = specialize(graph, sizes)  # to the passes, a symbolic size is never zero
    target, text = replace(cuda.target(None), sizes=SizeRanges(sizes)), str(graph)
    for name, after in each_pass(graph, target):
        if text != (text := str(after)):
            interpreter = backends.load("numpy").build(_round_trip(after), target, torch.device("cpu"))
            arguments = program.arguments("cpu")
            results = list(interpreter.bind(sizes)(arguments))
            updates = {param: results[result] for result, param in after.updates}
            left = [updates.get(position, argument) for position, argument in enumerate(arguments)]
            _assert_allowed(f"after {name}", [*results[: len(program.results)], *left], expected)
    compile(cuda.source(after, target), "kernels", "exec")


def _check_another_count(name, fast, program, device):
    """A trace and a plan serve the token counts that they claim to."""
    shape = next(iter(program.inputs.values())).shape
    if program.options["dynamic"] is None and len(shape) > 1:
        count = OTHER_COUNTS[sum(shape) % len(OTHER_COUNTS)]
        with suppress(Undecided):
            other = program.resized(shape[0], count)
            if count <= 8 * shape[0]:
                _check_call(f"{name}, with {count} for {shape[0]},", fast, other, other.expected(device), device)


def _round_trip(graph):
    parsed = fp8ir.parse(text := str(graph))
    assert str(parsed) == text
    return parsed


def _check_call(name, fast, program, expected, device):
    arguments = program.arguments(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8ir runs this function in PyTorch")
        results = fast(*arguments)
    results = [results] if isinstance(results, torch.Tensor) else results
    _assert_allowed(name, [*results, *arguments], expected)
    for number, (got, want) in enumerate(zip(results, expected, strict=False)):
        assert not want.value.is_contiguous() or got.is_contiguous(), f"{name}: result {number} is not row-major"
        assert _repeats(want.value) or not _repeats(got), f"{name}: the elements of result {number} share memory"


def _repeats(tensor):
    return tensor.numel() and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _assert_allowed(name, tensors, expected):
    for number, (got, want) in enumerate(zip(tensors, expected, strict=True)):
        place = f"{name}: tensor {number} of the results and arguments"
        assert (got.dtype, got.shape) == (want.value.dtype, want.value.shape), f"{place} is {got.dtype} {got.shape}"
        wrong = ~want.allows(got)
        assert not wrong.any(), (
            f"{place} is wrong in {wrong.sum()} of {got.numel()} elements, from {wrong.nonzero()[0].tolist()} on: "
            + ", ".join(
                f"{role} {x.double()[wrong][:3].tolist()}" for role, x in zip(_ROLES, (got, *want), strict=False)
            )
        )


_ROLES = ("got", "eager", "least", "most")

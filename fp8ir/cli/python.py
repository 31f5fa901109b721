"""Targets of the form file.py:name."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import fp8ir
from fp8ir.cli import tensors
from fp8ir.cli.options import check_size_names
from fp8ir.cli.targets import WrittenCall, has_suffix, read_bytes, symbols_of
from fp8ir.frontend.state import Snapshot
from fp8ir.frontend.structure import flatten, unflatten
from fp8ir.frontend.tensors import sizes_of
from fp8ir.frontend.text import parse_type
from fp8ir.ir import Fp8irError, Graph, Location
from fp8ir.ir.target import MANY

_MODULE = "fp8ir_target"


def trace_target(
    target: str, input_types: list[str], given: Mapping[str, int], strict: bool
) -> tuple[Graph, dict[str, int]]:
    """The graph, and its symbols' values: the given ones, else the example inputs'."""
    written = symbols_of([parse_type(text) for text in input_types])
    with running(target), torch.no_grad():
        fn, args = _load(target, has_inputs=bool(input_types))
        if args is None:
            meta = torch.device("meta")
            captured = Snapshot([_moved(fn, meta)]).tensors  # a global or a closure's tensor cannot be moved
            device = next((tensor.device for tensor in captured if tensor.dim()), meta)
            args = _examples(fn, input_types, dict.fromkeys(written, MANY) | dict(given), device)
        graph = fp8ir.trace(fn, *args, strict=strict)
    examples = flatten(tuple(args)).tensors
    sizes = sizes_of(graph.params[: len(examples)], examples)
    check_size_names(given, written | set(sizes))
    return graph, sizes | {name: value for name, value in given.items() if name not in written}


@contextmanager
def loaded(
    call: WrittenCall, device: torch.device, seed: int
) -> Iterator[tuple[Callable[..., Any] | Graph, list[Any]]]:
    """A target of either kind and its arguments, for a block that runs it."""
    given = tensors.TensorFile.read(call.inputs, device) if call.inputs else None
    torch.manual_seed(seed)
    with running(call.target), torch.no_grad():
        if call.graph is None:
            yield _load_call(call.target, call.input_types, call.sizes, device, given)
        else:
            check_size_names(call.sizes, call.graph.symbols)
            params = [param for param in call.graph.params if param.name not in call.constants]
            args = [
                given.take(p.name) if given else tensors.example(p.name, p.type, call.sizes, device) for p in params
            ]
            yield call.graph, args + [constant.to(device) for constant in call.constants.values()]


def _load_call(
    target: str,
    input_types: list[str],
    sizes: Mapping[str, int],
    device: torch.device,
    given: tensors.TensorFile | None,
) -> tuple[Callable[..., Any], list[Any]]:
    """The function and its arguments, on the device."""
    check_size_names(sizes, symbols_of([parse_type(text) for text in input_types]))
    fn, args = _load(target, has_inputs=bool(input_types or given))
    if given is not None:
        args = [
            given.take(parameter.name)
            if parameter.default is parameter.empty or parameter.name in given.tensors
            else parameter.default
            for parameter in _signature(fn).parameters.values()
            if parameter.kind < parameter.VAR_POSITIONAL
        ]
    elif args is None:
        args = _examples(fn, input_types, sizes, device)
    outline, leaves, objects = flatten(list(args))
    args = unflatten(outline, (leaf.to(device) for leaf in leaves), (_moved(each, device) for each in objects))
    return _moved(fn, device), list(args)


@contextmanager
def running(target: str) -> Iterator[None]:
    """Whatever goes wrong in the user's program becomes an error at its line. What it prints goes to stderr."""
    path = target.rpartition(":")[0] or target
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
        place = Location(path, lines[-1]) if lines else None
        if isinstance(error, Fp8irError):
            is_ours = error.location is None or Path(error.location.file).parent == Path(__file__).parent
            raise Fp8irError(error.message, place if is_ours else error.location) from None
        if isinstance(error, SyntaxError) and error.filename:
            raise Fp8irError(f"SyntaxError: {error.msg}", Location(error.filename, error.lineno or 1)) from None
        raise Fp8irError(f"{'' if place else f'{target}: '}{type(error).__name__}: {error}", place) from None


def _load(target: str, has_inputs: bool) -> tuple[Callable[..., Any], list[Any] | None]:
    """The function, and its arguments if a builder made them."""
    fn = _find(target)
    if isinstance(fn, type) and issubclass(fn, torch.nn.Module):
        fn = fn()
    if not callable(fn):
        raise Fp8irError(f"{target} is of type {type(fn).__name__}. Name a function, a module or a builder.")
    if isinstance(fn, torch.nn.Module) or _refusal(fn, 0):
        if not has_inputs:
            raise Fp8irError(f"{target} takes arguments. Give each one's type, as in --input 'bf16[16,4096]'.")
        return fn, None
    if has_inputs and _signature(fn).parameters:
        return fn, None
    match fn():
        case (built, tuple() | list() as args, *_) if callable(built):
            return built, None if has_inputs else list(args)
        case other:
            raise Fp8irError(f"{target} returns {type(other).__name__}, but a builder returns (fn, args).")


def _find(target: str) -> object:
    path, _, name = (target, "", "") if has_suffix(target, ".py") else target.rpartition(":")
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = path
    code = compile(read_bytes(path), path, "exec", dont_inherit=True)
    sys.path.insert(0, str(Path(path).resolve().parent))  # as `python file.py` does
    exec(code, vars(module))
    if name not in vars(module):
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, torch.nn.Module) or (callable(value) and getattr(value, "__module__", "") == _MODULE)
        ]
        cause = f"it defines no {name!r}" if name else "the name is missing"
        raise Fp8irError(f"{path}: {cause}. Write {path}:NAME, with one of: {', '.join(own) or 'nothing so far'}.")
    return vars(module)[name]


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)


def _refusal(fn: Callable[..., Any], count: int) -> str:
    """Why the function cannot be called with this many arguments, if it cannot."""
    try:
        _signature(fn).bind(*range(count))
    except TypeError as error:
        return str(error)
    return ""


def _examples(
    fn: Callable[..., Any], input_types: list[str], sizes: Mapping[str, int], device: torch.device
) -> list[Any]:
    names = list(_signature(fn).parameters)
    if refusal := _refusal(fn, len(input_types)):
        raise Fp8irError(f"--input: {refusal}. Give one for each argument, in order: {', '.join(names)}.")
    names += [""] * len(input_types)
    return [
        tensors.example(name, parse_type(text), sizes, device) for name, text in zip(names, input_types, strict=False)
    ]


def _moved(value: Any, device: torch.device) -> Any:
    module = inspect.unwrap(value)  # a compiled module wraps the module
    if isinstance(module, torch.nn.Module):
        module.to(device)
    return value

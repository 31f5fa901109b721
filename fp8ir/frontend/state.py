"""The Python state that a function can reach: closure cells, globals, attributes, and the tensors among them.

A trace is valid for one `key`. Its tensors are found again by their place in `tensors`, so replacing a weight, or a
submodule by one of the same make, needs no new trace.
"""

import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch

from fp8ir.frontend.bytecode import names_in
from fp8ir.frontend.structure import SCALARS, flatten, scalar_key

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "fp8ir"}
_RECORDS = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, threading.local)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules", *_HOOKS)
_MODULE_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training", *_MODULE_PARTS}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
}
_MISSING = object()
_EMPTY_CELL = types.CellType()


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.tallies: list[Any] = []
        """What the function only appends to or counts in. Its results cannot depend on these."""
        self.caches: list[Any] = []
        self.used_names = {"forward", "__call__", "__getitem__", "__getattr__"}
        """Of attributes and globals, in code that is not a library's."""
        self._compares_identities = False
        self._tokens: list[object] = []
        self._identical = _Checks()
        self._equal = _Checks()
        self._savers: list[Callable[[], Callable[[], None]]] = []
        """Each notes what one place holds now, and gives the function that puts it back."""
        self._walk(roots)
        self._undo = [save() for save in self._savers]
        self._tensor_ids = frozenset(map(id, self.tensors))
        self.key = tuple(self._tokens)

    def is_current(self) -> bool:
        """Cheap enough for every call. Lengths go first, so that no index is out of range."""
        for read, value in self._equal:
            if read() != value:
                return False
        for read, value in self._identical:  # noqa: SIM110, a loop is faster
            if read() is not value:
                return False
        return True

    def may_tell_apart(self, arguments: Sequence[torch.Tensor]) -> bool:
        """Whether the code may notice what a trace's stand-ins lack: Python attributes, or that two are one object."""
        if any(map(vars, arguments)) and not all(self.used_names.isdisjoint(vars(x)) for x in arguments):
            return True
        return self._compares_identities and len({*map(id, arguments)} - self._tensor_ids) < len(arguments)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    @contextmanager
    def reinstated(self) -> Iterator[None]:
        """This state for a moment, whatever has changed since."""
        with ExitStack() as stack:
            if not self.is_current():
                for save in self._savers:
                    stack.callback(save())
                self.restore()
            yield

    def _walk(self, roots: Iterable[Any]) -> None:
        self._pending = deque(("", root) for root in roots)
        self._namespaces: list[tuple[Any, set[str]]] = []
        seen: dict[int, tuple[int, Any]] = {}
        while self._pending:
            name, value = self._pending.popleft()
            if isinstance(value, SCALARS):
                self._tokens.append(scalar_key(value))
            elif id(value) in seen:
                self._tokens.append(seen[id(value)][0])
            else:
                seen[id(value)] = len(seen), value
                self._tokens.append(type(value))
                self._visit(name, value)
            if not self._pending:
                self._visit_namespaces()

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.names.append(name)
            if vars(value):
                self._visit_dict(name, vars(value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type | types.ModuleType):
            self._tokens.append(value)
            owners = value.__mro__ if isinstance(value, type) else [value]
            self._namespaces += [(owner, set()) for owner in owners if not _is_library(owner)]
        elif isinstance(value, np.ndarray):
            self._tokens += [value.dtype, value.shape, self._equal.add(value.tobytes)]
        elif isinstance(value, dict | list | tuple | set | frozenset | deque):
            self._visit_container(name, value)
            if not _is_library(type(value)):
                self._visit_object(name, value)
        elif type(value) in _WRAPPERS:
            self._pending += [(name, getattr(value, part)) for part in _WRAPPERS[type(value)]]
        elif isinstance(value, ContextVar):
            self._pending.append((name, self._identical.add(partial(value.get, _MISSING))))
        elif _is_record(value):
            self._visit_object(name, value)
        else:
            self._tokens.append(value)
            self._pending.append((name, getattr(value, "__wrapped__", None)))
            self.caches += [value] * hasattr(value, "cache_info")

    def _visit_container(self, name: str, items: Any) -> None:
        if isinstance(items, dict):
            self._visit_dict(name, items)
            return
        self._tokens.append(len(items))
        self._pending += [(f"{name}_{index}", item) for index, item in enumerate(items)]
        if isinstance(items, set):
            self._equal.add(items.copy)
            self._savers.append(lambda: partial(_refill, items, items.update, items.copy()))
        elif isinstance(items, list | deque):
            self._equal.add(items.__len__)
            self._savers.append(lambda: partial(_refill, items, items.extend, list(items)))
            for index in range(len(items)):
                self._identical.add(partial(items.__getitem__, index))

    def _visit_dict(self, name: str, items: dict[Any, Any], skipped: Iterable[str] = ()) -> None:
        """By dict's own methods: a subclass's may do anything."""
        self._equal.add(partial(dict.__len__, items))
        self._savers.append(lambda: partial(_refill, items, items.update, dict(dict.items(items))))
        keys = [key for key in dict.keys(items) if key not in skipped]
        self._tokens.append(tuple(map(scalar_key, keys)))
        for key in keys:
            inner = name if key in _MODULE_PARTS else f"{name}_{key}"
            self._pending.append((inner, self._identical.add(partial(dict.get, items, key, _MISSING))))

    def _visit_object(self, name: str, value: Any) -> None:
        self._pending.append((name, type(value)))
        if isinstance(value, torch.nn.Module):
            self._pending.append(("hook", _GLOBAL_HOOKS))
        if isinstance(value, threading.local):  # another thread has another dict
            self._identical.add(partial(vars, value))
        if hasattr(value, "__dict__"):
            self._visit_dict(name, vars(value), _MODULE_BOOKKEEPING if isinstance(value, torch.nn.Module) else ())
        for owner in type(value).__mro__:
            for slot, member in vars(owner).items():
                if isinstance(member, types.MemberDescriptorType) and not slot.startswith("__"):
                    self._visit_attribute(f"{name}_{slot}", value, slot)

    def _visit_attribute(self, name: str, owner: Any, attribute: str) -> None:
        read = partial(getattr, owner, attribute, _MISSING)
        self._pending.append((name, self._identical.add(read)))
        self._savers.append(lambda: partial(_put_back, read, read(), owner, attribute))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._tokens.append(code)
        self._pending += [("default", function.__defaults__), ("default", function.__kwdefaults__)]
        reads = names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell == _EMPTY_CELL:
                continue
            if name in reads.tallies and not flatten(cell.cell_contents).tensors:
                self.tallies.append(cell.cell_contents)
            else:
                self._visit_attribute(name, cell, "cell_contents")
        if str(function.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES:
            self.used_names |= reads.attributes
            self._compares_identities |= reads.compares_identities
            self._pending.append(("", vars(function) or None))
            for name in reads.globals:
                if name in reads.tallies and not flatten(value := function.__globals__.get(name)).tensors:
                    self.tallies.append(value)
                else:
                    self._visit_entry(function.__globals__, name, function.__globals__)

    def _visit_namespaces(self) -> None:
        """Of a class or a Python module, only what some code names: the rest may be a whole library.

        `getattr` may name anything, so then its numbers and tensors count too.
        """
        for owner, visited in self._namespaces:
            names = vars(owner).keys() & self.used_names
            if "getattr" in self.used_names:
                plain = (name for name, value in vars(owner).items() if isinstance(value, (*SCALARS, torch.Tensor)))
                names |= {name for name in plain if not name.startswith("__")}
            for name in sorted(names - visited):
                visited.add(name)
                self._visit_entry(vars(owner), name, owner)

    def _visit_entry(self, namespace: Mapping[str, Any], name: str, owner: Any) -> None:
        read = partial(namespace.get, name, _MISSING)
        value = self._identical.add(read)
        self._tokens.append(name)
        self._pending.append((name, value))
        self._savers.append(lambda: partial(_put_back, read, read(), owner, name))


class _Checks(list[tuple[Callable[[], Any], Any]]):
    """Each reader, and the value that it gave."""

    def add(self, reader: Callable[[], Any]) -> Any:
        self.append((reader, value := reader()))
        return value


def _is_record(value: Any) -> bool:
    """Whether its attributes are followed. A library's object is unhashable if its contents are its value."""
    is_mutable = type(value).__hash__ is None and hasattr(value, "__dict__")
    return is_mutable or isinstance(value, _RECORDS) or not _is_library(type(value))


def _is_library(owner: Any) -> bool:
    home = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    return str(home).partition(".")[0] in _LIBRARIES


def _refill(container: Any, fill: Callable[[Any], None], contents: Any) -> None:
    def parts(items: Any) -> list[int]:
        return list(map(id, [*dict.keys(items), *dict.values(items)] if isinstance(items, dict) else items))

    if parts(container) != parts(contents):
        container.clear()
        fill(contents)


def _put_back(read: Callable[[], Any], value: Any, owner: Any, name: str) -> None:
    if read() is not value:
        is_dict = isinstance(owner, MutableMapping)
        if value is _MISSING:
            (operator.delitem if is_dict else delattr)(owner, name)
        else:
            (operator.setitem if is_dict else setattr)(owner, name, value)

"""The names that a function's code uses."""

import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    tallies: frozenset[str]
    """Variables used only as `calls.append(...)`, `count += 1` or `counts[0] += 1`."""
    compares_identities: bool
    """Whether it has an `is` that may tell two tensors from one."""


@lru_cache(4096)
def names_in(function: CodeType) -> Names:
    """Nested functions and comprehensions included. A string counts as an attribute, for `getattr`."""
    used_globals: dict[str, None] = {}
    attributes: set[str] = set()
    only_tallied: dict[str, bool] = {}
    pending, identities = [function], False
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        attributes |= {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
        steps = list(dis.get_instructions(code))
        for index, step in enumerate(steps):
            identities |= step.opname == "IS_OP" and _may_be_a_tensor(steps[max(index - 8, 0) : index])
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                used_globals[step.argval] = None
            if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                tallied = _tallies(step.argval, steps[index + 1 : index + 9])
                only_tallied[step.argval] = only_tallied.get(step.argval, True) and tallied
    tallies = frozenset(name for name, tallied in only_tallied.items() if tallied)
    return Names(tuple(used_globals), frozenset(attributes), tallies, identities)


def _may_be_a_tensor(steps: Sequence[dis.Instruction]) -> bool:
    """Whether the value that these steps end with is neither a constant, a dtype, nor of a module such as `torch`."""
    root = next((step for step in reversed(steps) if step.opname != "LOAD_ATTR"), steps[0])
    return steps[-1].argval != "dtype" and root.opname not in (*_CONSTANTS, "LOAD_GLOBAL")


def _tallies(name: str, steps: Sequence[dis.Instruction]) -> bool:
    """Whether the steps after a load of the variable only add to it."""
    if steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return bool(steps[0].argval == "append")
    if len(steps) < 3 or steps[0].opname not in _CONSTANTS:
        return False
    if steps[1].argrepr == "+=":
        return steps[2].opname.startswith("STORE") and steps[2].argval == name
    by_index = len(steps) > 5 and steps[1].opname == steps[2].opname == "COPY"
    return by_index and steps[4].opname in _CONSTANTS and steps[5].argrepr == "+="

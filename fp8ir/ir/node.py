"""The base of every op. An op is a dataclass, and its fields drive rewriting, printing and parsing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, NoReturn, TypeVar, dataclass_transform

from fp8ir.ir.dtype import DType
from fp8ir.ir.errors import Fp8irError, Location, current_location
from fp8ir.ir.types import Shape, TensorType, excess

OPS: dict[str, type[Node]] = {}
"""Every op, by its name in the text form."""

_OPERAND_ANNOTATIONS = ("Node", "Node | None", "tuple[Node, ...]")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An immutable value that compares by identity. Making one verifies it, so no ill-typed node exists.

    Fields annotated `Node`, `Node | None` or `tuple[Node, ...]` are operands; the others are attributes.
    An op whose `infer` gives a tuple has several results, which `Result` nodes pick out.
    """

    mnemonic: ClassVar[str]
    location: Location | None = dataclasses.field(default_factory=current_location, kw_only=True)
    operands: tuple[Node, ...] = dataclasses.field(init=False)
    inferred: TensorType | tuple[TensorType, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        operands: list[Node] = []
        for field in operand_fields(self.mnemonic):
            value = getattr(self, field.name)
            operands += value if isinstance(value, tuple) else [] if value is None else [value]
        object.__setattr__(self, "operands", tuple(operands))
        object.__setattr__(self, "inferred", self.infer())
        for tensor in self.types:
            if message := excess(tensor):
                self.fail(message)

    def infer(self) -> TensorType | tuple[TensorType, ...]:
        """Check the operands' types and the attributes, and give the result's type."""
        raise NotImplementedError

    def fail(self, message: str) -> NoReturn:
        raise Fp8irError(f"{self.mnemonic}: {message}", self.location)

    @property
    def types(self) -> tuple[TensorType, ...]:
        return self.inferred if isinstance(self.inferred, tuple) else (self.inferred,)

    @property
    def type(self) -> TensorType:
        if isinstance(self.inferred, tuple):
            self.fail("this op has several results. Use one of them.")
        return self.inferred

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def attributes(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in attribute_fields(self.mnemonic)}

    def replace(self, **changes: Any) -> Node:
        return dataclasses.replace(self, **changes)

    def with_operands(self, new: Mapping[Node, Node], **changes: Any) -> Node:
        """This op on other operands, or this very node if nothing changes."""
        operands = tuple(map(new.get, self.operands, self.operands))
        if not changes and operands == self.operands:
            return self
        fields = {}
        for field in operand_fields(self.mnemonic):
            value = getattr(self, field.name)
            fields[field.name] = (
                tuple(map(new.get, value, value)) if isinstance(value, tuple) else new.get(value, value)
            )
        if changes or [x.inferred for x in operands] != [x.inferred for x in self.operands]:
            return self.replace(**changes | fields)
        twin = object.__new__(type(self))  # on operands of the same types, it needs no second check
        vars(twin).update(self.attributes, **fields, location=self.location, operands=operands, inferred=self.inferred)
        return twin

    def __repr__(self) -> str:
        return f"<{self.mnemonic} : {', '.join(map(str, self.types))}>"


@cache
def operand_fields(mnemonic: str) -> tuple[dataclasses.Field[Any], ...]:
    return tuple(
        field for field in dataclasses.fields(OPS[mnemonic]) if field.init and field.type in _OPERAND_ANNOTATIONS
    )


@cache
def attribute_fields(mnemonic: str) -> tuple[dataclasses.Field[Any], ...]:
    own = (field for field in dataclasses.fields(OPS[mnemonic]) if field.init and field.name != "location")
    return tuple(field for field in own if field.type not in _OPERAND_ANNOTATIONS)


NodeT = TypeVar("NodeT", bound=Node)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def op(mnemonic: str) -> Callable[[type[NodeT]], type[NodeT]]:
    """Define an op. Its module needs `from __future__ import annotations`."""

    def define(kind: type[NodeT]) -> type[NodeT]:
        kind.mnemonic = mnemonic
        OPS[mnemonic] = kind
        return dataclasses.dataclass(frozen=True, eq=False, repr=False)(kind)

    return define

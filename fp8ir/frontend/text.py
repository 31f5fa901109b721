"""From the text form to a graph. The ops' fields and annotations drive it, so a new op needs nothing here."""

import difflib
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, ForwardRef, NoReturn, Union, get_args, get_origin, get_type_hints

from lark import Token

from fp8ir.frontend.text_syntax import Function, Statement, TextError, WrittenType, as_size, name_of, read, spelling
from fp8ir.ir import (
    ALL,
    OPS,
    POINTWISE,
    DType,
    Expr,
    Fp8irError,
    Graph,
    Map,
    Matmul,
    Node,
    Opaque,
    Param,
    Result,
    TensorType,
    located,
    results_of,
)
from fp8ir.ir.node import attribute_fields, operand_fields
from fp8ir.ir.pointwise import Signature
from fp8ir.ir.syntax import IMPLIED, PREVIOUS_EFFECT, TextLine, implied_value, none_word
from fp8ir.ir.verify import verify


def parse(text: str, filename: str = "<text>") -> Graph:
    """The verified graph that the text describes. `filename` is for messages."""
    try:
        function = read(text, "file")
        graph = _Scope(filename).graph(function)
    except TextError as error:
        raise Fp8irError(error.message, TextLine(filename, error.line)) from None
    with located(TextLine(filename, function.name.line)):
        verify(graph)
    return graph


def parse_type(text: str) -> TensorType:
    """A type such as `bf16[16,4096]`. Without a layout it is row-major."""
    try:
        written: WrittenType = read(text, "lone_type")
    except TextError as error:
        raise Fp8irError(f"{text!r} is not a type like bf16[16,4096]: {error.message}") from None
    return written.type


class _Scope:
    """The names of one function. A region sees nothing of the function around it."""

    def __init__(self, filename: str) -> None:
        self._filename = filename
        self._values: dict[str, Node] = {}
        self._last_effect: Node | None = None

    def graph(self, function: Function) -> Graph:
        params = []
        for name, written in function.params:
            params.append(Param(name_of(name), written.type, location=self._line(name)))
            self._define(name, params[-1])
        for statement in function.statements:
            self._add(statement)
        numbers: dict[Node, int] = {param: number for number, param in enumerate(params)}
        updates = []
        for index, (_, into) in enumerate(function.returned):
            if into is not None:
                if self._value(into) not in numbers:
                    raise TextError(f"{into} is not a parameter, so nothing can be written into it.", into)
                updates.append((index, numbers[self._value(into)]))
        results = tuple(self._value(name) for name, _ in function.returned)
        return Graph(name_of(function.name), tuple(params), results, tuple(updates), self._last_effect)

    def _add(self, statement: Statement) -> None:
        kind = _op_class(statement.op)
        fields = self._operands(kind, statement) | _attributes(kind, statement)
        for field in attribute_fields(kind.mnemonic):
            if field.type == "Graph" and statement.region:
                fields[field.name] = _Scope(self._filename).graph(statement.region)
        _complete(kind, statement, fields)
        if kind is Opaque and fields.get("effect"):
            fields[PREVIOUS_EFFECT] = self._last_effect
        try:
            node = kind(**fields, location=statement.loc or self._line(statement.op))
        except Fp8irError as error:  # the fault is in this text, wherever the op first came from
            raise TextError(error.message, statement.op) from None
        _check_results(node, statement)
        for name, result in zip(statement.results, results_of(node), strict=True):
            self._define(name, result)
        if isinstance(node, Opaque) and node.effect:
            self._last_effect = node

    def _operands(self, kind: type[Node], statement: Statement) -> dict[str, Any]:
        fields = {field.name: field for field in operand_fields(kind.mnemonic) if field.name != PREVIOUS_EFFECT}
        found: dict[str, Any] = {name: [] for name, field in fields.items() if str(field.type).startswith("tuple")}
        places = list(fields)  # those still open to an operand without a name
        for keyword, value in statement.operands:
            if keyword is not None and keyword not in fields:
                _fail(statement, f"there is no operand {keyword}. {_choices(keyword, fields)}")
            if keyword is None and not places:
                _fail(statement, f"there is no place for {value}. The operands are ({', '.join(fields)}), in order.")
            name = str(keyword or places[0])
            if isinstance(found.get(name), list):
                found[name].append(self._value(value))
            elif name in found:
                _fail(statement, f"the operand {name} is given twice. Remove one.")
            else:
                found[name] = self._value(value)
                places = [] if keyword else places[1:]
        return {name: tuple(value) if isinstance(value, list) else value for name, value in found.items()}

    def _value(self, name: Token) -> Node:
        if (value := self._values.get(name_of(name))) is None:
            raise TextError(f"{name} is not defined. Define it on an earlier line, or as a parameter.", name)
        return value

    def _define(self, name: Token, value: Node) -> None:
        if self._values.setdefault(name_of(name), value) is not value:
            raise TextError(f"{name} is already defined. Give each value a name of its own.", name)

    def _line(self, token: Token) -> TextLine:
        return TextLine(self._filename, token.line or 1)


def _fail(statement: Statement, message: str) -> NoReturn:
    raise TextError(f"{statement.op}: {message}", statement.op)


def _choices(wrong: str, names: Iterable[str]) -> str:
    names = list(names)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from {', '.join(names)}." if names else "Remove it."


def _op_class(name: Token) -> type[Node]:
    kind = Map if name in POINTWISE else OPS.get(name)
    if kind is None or name in _UNWRITTEN:
        names = (name for name in (*OPS, *POINTWISE) if name not in _UNWRITTEN)
        raise TextError(f"there is no op {name}. {_choices(name, names)}", name)
    return kind


_UNWRITTEN = (Param.mnemonic, Result.mnemonic, Map.mnemonic)


def _attributes(kind: type[Node], statement: Statement) -> dict[str, Any]:
    """The attributes that the braces and the result types give."""
    found: dict[str, Any] = {"fn": str(statement.op)} if kind is Map else {}
    fields = {field.name: field for field in attribute_fields(kind.mnemonic) if field.name not in found}
    for name, written in statement.attributes:
        if name not in fields:
            _fail(statement, f"there is no attribute {name}. {_choices(name, fields)}")
        if name in found:
            _fail(statement, f"the attribute {name} is given twice. Remove one.")
        annotation, none = _annotations(kind.mnemonic)[name], none_word(fields[name])
        found[str(name)] = next(_readings(written, annotation, none), MISSING)
        if found[name] is MISSING:
            _fail(statement, f"{name} is {spelling(written)}, but it takes {_describe(annotation, none)}.")
    for field in fields.values():
        if field.name in IMPLIED and (statement.types or (field.name == "declared" and not statement.results)):
            found.setdefault(field.name, implied_value(field, [written.type for written in statement.types]))
    return found


@cache
def _annotations(mnemonic: str) -> dict[str, Any]:
    return get_type_hints(OPS[mnemonic])


def _readings(value: Any, annotation: Any, none: str, union: Any = None) -> Iterator[Any]:
    """What a written value means as the annotated type: nothing, if it is not of that type."""
    origin, args = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, ForwardRef):  # how a recursive union, such as `Argument`, names itself
        yield from _readings(value, union, none)
    elif origin in (Union, UnionType):
        for member in args:
            yield from _readings(value, member, none, annotation)
    elif origin is tuple:
        if isinstance(value, tuple) and (args[-1] is ... or len(args) == len(value)):
            members = args[:1] * len(value) if args[-1] is ... else args
            items = tuple(next(_readings(v, m, none, union), MISSING) for v, m in zip(value, members, strict=True))
            if not any(item is MISSING for item in items):
                yield items
    elif isinstance(value, Token):
        if value in (words := _words(annotation, none)):
            yield words[value]
        elif annotation is Expr and (size := as_size(value)) is not None:
            yield size
    elif type(value) is annotation or (annotation is float and isinstance(value, int)):
        yield value


def _words(annotation: Any, none: str) -> dict[str, Any]:
    """The bare words that are values of a type."""
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return {str(member): member for member in annotation}
    if annotation is bool:
        return {"true": True, "false": False}
    return {none: None} if annotation is NoneType else {}


def _describe(annotation: Any, none: str) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        if len(args) > 3:
            return "any value"
        return " or ".join(_describe(member, none) for member in args)
    if origin is tuple:
        return "[" + ", ".join("..." if member is ... else _describe(member, none) for member in args) + "]"
    names = {int: "an integer", float: "a number", str: "a quoted string", Expr: "a size"}
    return names.get(annotation) or " or ".join(_words(annotation, none)) or "no value in braces"


def _complete(kind: type[Node], statement: Statement, fields: dict[str, Any]) -> None:
    """Fill in what a person may leave out because it has one meaning, and refuse what is still missing."""
    if kind is Map and "to" not in fields and (to := _map_dtype(fields["fn"], fields["args"])):
        fields["to"] = to
    if kind is Matmul:
        for side in "ab":
            if side in fields and f"scale_{side}" in fields:  # one scale for an axis, or one for each index
                block = tuple(ALL if size == 1 else 1 for size in fields[f"scale_{side}"].shape)
                fields.setdefault(f"block_{side}", block)
    for field in (*operand_fields(kind.mnemonic), *attribute_fields(kind.mnemonic)):
        if field.name not in fields and field.default is MISSING:
            _fail(statement, _how_to_give(field))
    if statement.region and not any(isinstance(value, Graph) for value in fields.values()):
        _fail(statement, "this op has no region. Remove the func after it.")


def _map_dtype(fn: str, args: tuple[Node, ...]) -> DType | None:
    signature = POINTWISE[fn].signature
    if signature is Signature.COMPARE:
        return DType.i1
    dtypes = {arg.dtype for arg in args[signature is Signature.SELECT :]}
    return dtypes.pop() if len(dtypes) == 1 else None


def _how_to_give(field: Field[Any]) -> str:
    if field.name in IMPLIED:
        return "the result's type cannot be inferred. Write it after a colon."
    if field.type == "Graph":
        return f"the {field.name} is missing. Write it as a func on the next line."
    if field.type == "Node":
        return f"the operand {field.name} is missing. Add it."
    return f"the attribute {field.name} is missing. Add {{{field.name} = ...}}."


def _check_results(node: Node, statement: Statement) -> None:
    count = len(node.types)
    if len(statement.results) != count or len(statement.types) not in (0, count):
        _fail(statement, f"it has {count} result{'s' * (count != 1)}. Give each one name, and one type or none.")
    for name, actual, (written, has_layout) in zip(statement.results, node.types, statement.types, strict=False):
        if (written.dtype, written.shape) != (actual.dtype, actual.shape) or (has_layout and written != actual):
            said = written if has_layout else written.brief
            _fail(statement, f"{name} is {actual}, but its type is written as {said}. Correct it or leave it out.")

"""From text to a syntax tree. Sizes and types are built here; what needs an op's fields is left to `text`."""

import io
import json
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, cast

import lark
from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args
from lark.grammar import Rule
from lark.lark import PostLex
from lark.lexer import TerminalDef

from fp8ir import disk_cache
from fp8ir.ir import DType, Expr, Fp8irError, Layout, Location, Operand, Size, TensorType, TorchValue, symbol
from fp8ir.ir.limits import MOST_AXES, MOST_BRACKETS, MOST_DIGITS, MOST_TEXT, size_excess
from fp8ir.ir.printer import format_value
from fp8ir.ir.size import CALLS, at_most, total
from fp8ir.ir.syntax import RESERVED, VERSION
from fp8ir.ir.types import ALIGNED, excess


class TextError(Exception):
    """A fault on a line, for the caller who knows the file to report."""

    def __init__(self, message: str, at: Token | UnexpectedCharacters) -> None:
        self.message, self.line = message, at.line or 1


class WrittenType(NamedTuple):
    type: TensorType
    has_layout: bool


class Function(NamedTuple):
    name: Token
    params: tuple[tuple[Token, WrittenType], ...]
    statements: tuple["Statement", ...]
    returned: tuple[tuple[Token, Token | None], ...]  # each result, and the parameter that it is written into


class Statement(NamedTuple):
    results: tuple[Token, ...]
    op: Token
    operands: tuple[tuple[Token | None, Token], ...]  # (field name, value)
    attributes: tuple[tuple[Token, Any], ...]  # a bare word in a value is still a Token: its field gives it meaning
    types: tuple[WrittenType, ...]
    loc: Location | None
    region: Function | None


def read(text: str, start: str) -> Any:
    """The syntax of a grammar rule: a `Function` for "file", and a `WrittenType` for "lone_type"."""
    if len(text) > MOST_TEXT:
        raise TextError(f"IR text has at most {MOST_TEXT:,} characters. Split the program.", Token("", "", line=1))
    text = io.StringIO(text.removeprefix("\ufeff"), newline=None).read()  # any line ends become \n
    try:
        return _parser().parse(text, start=start)
    except UnexpectedCharacters as error:
        raise TextError(f"syntax error: unexpected {error.char!r} in column {error.column}.", error) from None
    except UnexpectedToken as error:
        token = error.token
        found = _TERMINALS[token.type] if token.type in ("_NL", "$END") else f"{str(token)!r} in column {token.column}"
        wanted = sorted({_describe(name) for name in error.accepts or error.expected})
        raise TextError(f"syntax error: expected {' or '.join(wanted)}, but found {found}.", token) from None


def name_of(token: Token) -> str:
    """What a `%name` or an `@name` says, without its sigil and quotes."""
    return _unquoted(token, token[1:]) if token[1] == '"' else token[1:]


def spelling(value: Any) -> str:
    """A value as it was written, for messages."""
    if isinstance(value, tuple):
        return "[" + ", ".join(map(spelling, value)) + "]"
    return str(value) if isinstance(value, Token) else format_value(value)


def as_size(value: Any) -> Size | None:
    if isinstance(value, Token):
        return None if value in RESERVED else symbol(str(value))
    return value if isinstance(value, int | Expr) else None


_TERMINALS = {
    "VALUE": "a %value",
    "FUNCTION_NAME": "an @name",
    "WORD": "a word",
    "STRING": "a string",
    "INT": "a number",
    "FLOAT": "a number",
    "INPUT": "a $number",
    "SIGN": "an operator",
    "TIMES": "an operator",
    "_NL": "the end of the line",
    "$END": "the end of the text",
}

_OPERATORS = {"*": operator.mul, **CALLS}


def _describe(terminal: str) -> str:
    return _TERMINALS.get(terminal) or repr(_parser().get_terminal(terminal).pattern.value)


def _unquoted(token: Token, text: str) -> str:
    try:
        return str(json.loads(text, strict=False))
    except json.JSONDecodeError:
        raise TextError(f"{text} has an unknown escape. Write a backslash as two.", token) from None


def _size(value: Any, at: Token) -> Size:
    if (size := as_size(value)) is None:
        raise TextError(f"{spelling(value)} is not a size. Write a whole number, or an expression such as 2*m.", at)
    return size


def _extents(values: tuple[Any, ...], at: Token) -> tuple[Size, ...]:
    sizes = tuple(_size(value, at) for value in values)
    if any(at_most(size, -1) for size in sizes):
        raise TextError(f"{spelling(values)} has a negative entry. Sizes and strides are at least 0.", at)
    return sizes


def _integer(token: Token) -> int:
    digits = token.removeprefix("$")
    return cast(int, _within_limits(int(digits.lstrip("0")[: MOST_DIGITS + 1] or 0), token))


def _within_limits(size: Size, at: Token) -> Size:
    if message := size_excess(size):
        raise TextError(message, at)
    return size


@contextmanager
def _blamed_on(token: Token) -> Iterator[None]:
    try:
        yield
    except Fp8irError as error:
        raise TextError(error.message, token) from None


@v_args(inline=True)
class _Builder(Transformer[Token, Any]):
    """One method for each rule of the grammar, called as the parser finishes it."""

    def _items(self, *items: Any) -> tuple[Any, ...]:
        return items

    params = param = statements = return_ = returned = results = operands = operand = _items
    attributes = attribute = types = layout = list = _items

    def file(self, _version: None, function: Function) -> Function:
        return function

    def version(self, number: Token) -> None:
        if not 1 <= _integer(number) <= VERSION:
            message = f"this text is version {number}, but this fp8ir reads versions up to {VERSION}. Upgrade fp8ir."
            raise TextError(message, number)

    def function(self, *parts: Any) -> Function:
        return Function(*parts)

    def statement(self, results: Any, op: Token, operands: Any, attributes: Any, types: Any, *rest: Any) -> Statement:
        return Statement(results or (), op, operands or (), attributes or (), types or (), *rest)

    def loc(self, file: Token, line: Token) -> Location:
        return Location(self.string(file), _integer(line))

    def lone_type(self, written: WrittenType) -> WrittenType:
        return written

    def type(self, name: Token, sizes: tuple[Any, ...], layout: tuple[Any, ...] | None) -> WrittenType:
        if name not in DType.__members__:
            raise TextError(f"there is no dtype {name}. Choose from {', '.join(DType.__members__)}.", name)
        if len(sizes) > MOST_AXES:
            raise TextError(f"a tensor has at most {MOST_AXES} axes, not {len(sizes)}. Merge some.", name)
        dtype, shape = DType[name], _extents(sizes, name)
        with _blamed_on(name):
            tensor = TensorType(dtype, shape, _layout(name, shape, layout or ()))
            if message := excess(tensor):
                raise TextError(message, name)
        return WrittenType(tensor, layout is not None)

    def integer(self, token: Token) -> int:
        return _integer(token)

    def real(self, token: Token) -> float:
        return float(token)

    def string(self, token: Token) -> str:
        return _unquoted(token, token)

    def input(self, token: Token) -> Operand:
        return Operand(_integer(token))

    def torch_value(self, kind: Token, name: Token) -> TorchValue:
        return TorchValue(str(kind), self.string(name))

    def sum(self, first: Any, *rest: Any) -> Size:
        pairs = zip(rest[::2], rest[1::2], strict=True)
        with _blamed_on(rest[0]):
            others = [-_size(term, sign) if sign == "-" else _size(term, sign) for sign, term in pairs]
            return _within_limits(total([_size(first, rest[0]), *others]), rest[0])

    def product(self, result: Any, *rest: Any) -> Any:
        for sign, term in zip(rest[::2], rest[1::2], strict=True):
            if term == 0 and sign in ("//", "%"):
                raise TextError("a size is divided by zero.", sign)
            with _blamed_on(sign):
                result = _within_limits(_OPERATORS[sign](_size(result, sign), _size(term, sign)), sign)
        return result

    def signed(self, sign: Token, value: Any) -> Any:
        return self.sum(0, sign, value)

    def extreme(self, name: Token, left: Any, right: Any) -> Any:
        if name not in CALLS:
            raise TextError(f"sizes have no function {name}. Use min or max.", name)
        return self.product(left, name, right)


def _layout(at: Token, shape: tuple[Size, ...], items: tuple[Any, ...]) -> Layout:
    order = [item for item in items if isinstance(item, int)]
    named = dict(item for item in items if not isinstance(item, int))
    strides, align = named.get("strides"), named.get("align", ALIGNED)
    if len(order) + len(named.keys() & {"strides", "align"}) != len(items) or (order and strides is not None):
        raise TextError("a layout is an order such as {1,0}, or {strides=[...]}, and then perhaps align=N.", at)
    if not isinstance(align, int) or align < 1 or ALIGNED % align:
        raise TextError(f"align is {spelling(align)}, but it is a power of two up to {ALIGNED} bytes.", at)
    if strides is not None:
        if not isinstance(strides, tuple) or len(strides) != len(shape):
            raise TextError(f"strides is {spelling(strides)}, but it lists one for each of {len(shape)} axes.", at)
        return Layout(_extents(strides, at), align)
    if order and sorted(order) != list(range(len(shape))):
        raise TextError(f"the order {order} does not name each of the {len(shape)} axes once.", at)
    return Layout(Layout.dense(shape, order or None).strides, align)


class _Lines(PostLex):
    """Ends each line that says something with one _NL. A line goes on inside brackets, but not in a function's."""

    always_accept = ("_NL",)

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth, functions, last = 0, 0, None
        for token in stream:
            if token.type == "_NL" and (depth or last is None or last.type == "_NL"):
                continue
            if token.type in ("LPAR", "LSQB") or (token.type == "LBRACE" and last != ")"):
                depth += 1
            elif token.type in ("RPAR", "RSQB", "RBRACE") and depth:
                depth -= 1
            elif token.type in ("LBRACE", "RBRACE"):
                functions += 1 if token.type == "LBRACE" else -1
            if max(depth, functions) > MOST_BRACKETS:
                raise TextError(f"brackets and regions nest at most {MOST_BRACKETS} deep. Flatten them.", token)
            yield (last := token)
        if last is not None and last.type != "_NL" and not depth:
            yield Token.new_borrow_pos("_NL", "\n", last)


@cache
def _parser() -> Lark:
    """Its tables take longer to build than a small text takes to dump. lark's own cache would be a pickle."""
    grammar, starts = files(__package__).joinpath("text.lark").read_text(encoding="utf-8"), ["file", "lone_type"]
    key = f"lark {lark.__version__} {starts} {_Lines.always_accept} {grammar}"
    if (tables := disk_cache.read(key)) is None:
        built = Lark(grammar, parser="lalr", start=starts, postlex=_Lines())
        data, memo = built.memo_serialize([TerminalDef, Rule])
        del data["options"]["postlex"]
        disk_cache.write(key, tables := json.dumps({"data": data, "memo": memo}).encode())
    saved = json.loads(tables, object_hook=lambda table: {int(k) if k.isdigit() else k: v for k, v in table.items()})
    saved["data"]["options"] |= {"postlex": _Lines(), "transformer": _Builder()}
    return Lark.load(saved)

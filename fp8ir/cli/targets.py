"""Finding and reading what a command works on."""

import io
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fp8ir.cli.options import parse_sizes
from fp8ir.frontend.text import parse
from fp8ir.ir import Fp8irError, Graph, TensorType
from fp8ir.ir.limits import MOST_MLIR, MOST_PIPED, MOST_TEXT
from fp8ir.ir.size import symbols

if TYPE_CHECKING:
    import torch


def is_python(target: str) -> bool:
    return has_suffix(target, ".py") or has_suffix(target.rpartition(":")[0], ".py")


def has_suffix(path: str, suffix: str) -> bool:
    return path.lower().endswith(suffix)


def read_bytes(path: str, most: int = MOST_TEXT) -> bytes:
    """A pipe has no size to ask for, so it is read until it passes the limit."""
    content = io.BytesIO()
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            size = 0 if path == "-" else Path(path).stat().st_size
            while max(size, content.tell()) <= most:
                if not content.write(file.read(1 << 20)):
                    return content.getvalue()
    except OSError as error:
        raise Fp8irError(f"{path}: cannot read it: {error.strerror}.") from None
    raise Fp8irError(f"{path}: it is larger than the limit of {most >> 20:,} MiB. Split the program.")


def read_graph(
    path: str, input_types: list[str] | None, strict: bool = False
) -> tuple[Graph, dict[str, "torch.Tensor"]]:
    """The graph in a text file, and the values of those parameters that the file holds itself."""
    name = "<stdin>" if path == "-" else path
    if input_types:
        raise Fp8irError(f"{name} declares the types of its own parameters. Leave --input out, or use --size.")
    most = MOST_MLIR if has_suffix(path, ".mlir") else MOST_PIPED if path == "-" else MOST_TEXT
    try:
        text = read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Fp8irError(f"{name}: this is not UTF-8 text. Give a .fp8ir or .mlir file, or file.py:name.") from None
    if has_suffix(path, ".mlir") or (path == "-" and re.search(r"(?m)^\s*func\.func\b", text)):
        from fp8ir.frontend.mlir import import_mlir  # imports torch

        return import_mlir(text, name, strict)
    return parse(text, name), {}


class WrittenCall(NamedTuple):
    """What a command line says of a program and its inputs. `graph` is None for a Python target."""

    target: str
    graph: Graph | None
    constants: dict[str, "torch.Tensor"]
    input_types: list[str]
    inputs: Path | None
    sizes: dict[str, int]


def read_call(target: str, input_types: list[str] | None, inputs: Path | None, size: list[str] | None) -> WrittenCall:
    """Finds the faults that need no torch, which is slow to import."""
    sizes = parse_sizes(size)
    if inputs and (input_types or sizes):
        raise Fp8irError("the tensors of --inputs have their own types. Leave --input and --size out.")
    graph, constants = (None, {}) if is_python(target) else read_graph(target, input_types)
    return WrittenCall(target, graph, constants, input_types or [], inputs, sizes)


def symbols_of(types: list[TensorType]) -> set[str]:
    return {name for declared in types for size in (*declared.shape, *declared.strides) for name in symbols(size)}

"""A parsed module of the torch dialect: its function's ops, arguments and literals, in PyTorch's terms."""

import math
import re
from typing import Any, NamedTuple

import torch

from fp8ir.frontend.tensors import TORCH_DTYPES
from fp8ir.ir import DType, Fp8irError, Location
from fp8ir.ir.limits import MOST_MLIR, MOST_MLIR_BRACKETS
from fp8ir.ir.mlir import ELEMENT_TYPES, bindings

_DTYPES = {
    name if dtype.is_float or dtype is DType.i1 else f"{'u' if dtype is DType.u8 else 's'}{name}": TORCH_DTYPES[dtype]
    for dtype, name in ELEMENT_TYPES.items()
}
UNVERIFIED = "unverified."
"""A prefix that hides an op from its dialect."""
_ANY_SIZE = range(2, 2**31)  # as for torch.export, 0 and 1 are not told apart from other sizes
_HOW_TO_WRITE = "Give what torch_mlir.fx.export_and_import writes."


class Declared(NamedTuple):
    """A tensor's type. A dynamic size is the range of its values."""

    dtype: torch.dtype
    sizes: list[int | range]


def declared(mlir_type: Any) -> Declared | None:
    """None for any type but a tensor's of known rank and of a dtype that the IR has."""
    match = re.fullmatch(r"!torch\.v?tensor<\[([\d?,]*)\],(\w+)>", str(mlir_type))
    if not match or match[2] not in _DTYPES:
        return None
    return Declared(
        _DTYPES[match[2]], [_ANY_SIZE if size == "?" else int(size) for size in match[1].split(",") if size]
    )


def _check_nesting(text: str, file: str) -> None:
    """MLIR's parser recurses, and ends the process when it runs out of stack."""
    depth = 0
    for token in re.finditer(r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|([<(\[{])|([>)\]}])', text):
        depth = max(0, depth + bool(token[1]) - bool(token[2]))
        if depth > MOST_MLIR_BRACKETS:
            place = Location(file, text.count("\n", 0, token.start()) + 1)
            raise Fp8irError(f"brackets nest at most {MOST_MLIR_BRACKETS:,} deep. {_HOW_TO_WRITE}", place)


class TorchModule:
    def __init__(self, text: str, file: str) -> None:
        self._ir, self._file = bindings("ir"), file
        self._module = self._parse(text)
        function = self._function()
        self.name: str = function.attributes["sym_name"].value
        self.location = self.location_of(function)
        self.block = function.regions[0].blocks[0]
        self.ops = [op.operation for op in self.block.operations]
        self.names = {argument: f"arg{index}" for index, argument in enumerate(self.block.arguments)}
        """The name of each value that is a parameter of the graph."""
        self.arguments = {name: self._declared(value, self.location) for value, name in self.names.items()}
        self.constants: dict[str, torch.Tensor] = {}
        self._literal_bytes = 0
        self._read_ranges()
        self._read_literals()
        devices = {op.attributes["value"].value for op in self.ops if op.name == "torch.constant.device"}
        self.device = torch.device("cpu" if devices <= {"cpu"} else "meta")
        """Whose arithmetic the module has. Meta tensors get CUDA's."""

    def location_of(self, op: Any) -> Location:
        """The innermost line that is not PyTorch's own: of the user's code if the module tells, else of its text."""
        pending = [self._ir.Location.from_attr(op.location.attr, op.location.context)]  # as its own subclass
        while pending:
            place = pending.pop()
            if isinstance(place, self._ir.CallSiteLoc):
                pending += [place.caller, place.callee]
            elif isinstance(place, self._ir.NameLoc):
                pending.append(place.child_loc)
            elif isinstance(place, self._ir.FileLineColLoc) and not re.search(
                r"(^|-packages.)torch[/\\]", place.filename
            ):
                return Location(place.filename, place.start_line or 1)
        return Location(self._file, 1)

    def _parse(self, text: str) -> Any:
        _check_nesting(text, self._file)
        context = self._ir.Context()
        context.enable_multithreading(False)
        bindings("dialects.torch").register_dialect(context)
        context.allow_unregistered_dialects = True  # so that such an op is refused by name, like any other
        # The importer writes ops that the dialect's verifier refuses, such as in-place ones and row scales for one
        # row. Such a module is printed in the generic form, and PyTorch checks its ops when they are replayed.
        text = re.sub(r'"(torch\.aten\.[\w.]+"\()', rf'"{UNVERIFIED}\1', text)
        try:
            return self._ir.Operation.parse(text, source_name=self._file, context=context).operation
        except self._ir.MLIRError as error:
            first = error.error_diagnostics[0]
            raise Fp8irError(
                f"this is not valid MLIR: {first.message}. {_HOW_TO_WRITE}", self.location_of(first)
            ) from None

    def _function(self) -> Any:
        top = self._module
        ops = [op.operation for op in top.regions[0].blocks[0].operations] if top.name == "builtin.module" else [top]
        functions = [op for op in ops if op.name == "func.func" and len(op.regions[0].blocks)]
        public = [op for op in functions if "sym_visibility" not in op.attributes]
        if len(public) != 1:
            message = f"the module has {len(public)} public functions, not one. {_HOW_TO_WRITE}"
            raise Fp8irError(message, self.location_of(top))
        return public[0]

    def _declared(self, value: Any, place: Location) -> Declared:
        if (tensor := declared(value.type)) is None:
            message = f"{value.type} is not a !torch.vtensor of known rank and a supported dtype. {_HOW_TO_WRITE}"
            raise Fp8irError(message, place)
        return tensor

    def _read_ranges(self) -> None:
        for op in self.ops:
            if op.name == "torch.bind_symbolic_shape" and op.operands[0] in self.names:
                sizes = self.arguments[self.names[op.operands[0]]].sizes
                for axis, size in enumerate(op.attributes["shape_expressions"].value.results):
                    if isinstance(sizes[axis], range) and (match := re.fullmatch(r"s(\d+)", str(size))):
                        bounds = op.operands[1 + int(match[1])].owner.attributes
                        least = max(bounds["min_val"].value, _ANY_SIZE[0])
                        sizes[axis] = range(least, max(least, min(bounds["max_val"].value, _ANY_SIZE[-1])) + 1)

    def _read_literals(self) -> None:
        """The importer repeats a literal at each use."""
        literals = [op for op in self.ops if op.name == "torch.vtensor.literal"]
        # The bindings give a resource's bytes only by printing them.
        printed = self._module.get_asm() if literals else ""
        resources = dict(re.findall(r'(?m)^ +(\S+|".*"): "0x[0-9A-F]{8}([0-9A-F]*)",?$', printed))
        names: dict[Any, str] = {}
        for op in literals:
            value = op.attributes["value"]
            if value not in names:
                names[value] = f"constant{len(names)}"
                self.constants[names[value]] = self._literal(op, resources)
            self.names[op.result] = names[value]

    def _literal(self, op: Any, resources: dict[str, str]) -> torch.Tensor:
        value, place = op.attributes["value"], self.location_of(op)
        dtype, shape = self._declared(op.result, place).dtype, value.type.shape
        self._literal_bytes += math.prod(shape) * dtype.itemsize
        if self._literal_bytes > MOST_MLIR:
            raise Fp8irError(f"the literals take over {MOST_MLIR >> 20:,} MiB. Make them arguments.", place)
        try:
            if resource := re.match(r"dense_resource<(.*)> : ", str(value)):
                data = bytearray.fromhex(resources[resource[1]])
                return torch.frombuffer(data, dtype=dtype).view(shape)
            numbers = [value.get_splat_value().value] if value.is_splat else list(value)
            tensor = torch.tensor(numbers, dtype=torch.float64 if dtype.is_floating_point else None).to(dtype)
            return tensor.repeat(len(value) if value.is_splat else 1).view(shape)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            message = f"the data of a {op.result.type} literal cannot be read. Print the module with none elided."
            raise Fp8irError(message, place) from None

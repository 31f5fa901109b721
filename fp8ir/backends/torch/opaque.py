"""The call of an op that only PyTorch has."""

from fp8ir.backends.torch.writer import Writer, format_dtype, format_number, format_tuple
from fp8ir.ir import DType, Expr, Graph, Opaque, Operand, Param, TorchValue, results_of
from fp8ir.ir.graph import Argument

_TORCH_VALUES = {
    "layout": ("strided",),
    "memory_format": ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d"),
}


def on_its_own(node: Opaque) -> Graph:
    """The graph of this op alone, by which the other backends hand it over."""
    params = tuple(Param(f"in{number}", x.type) for number, x in enumerate(node.inputs))
    alone = node.replace(inputs=params, after=None)
    return Graph("opaque", params, results_of(alone), last_effect=alone)


def lower_opaque(writer: Writer, node: Opaque) -> str:
    place = ascii(node.location and (node.location.file, node.location.line))
    op = writer.define("op", f"runtime.Op({node.target!a}, {place})")
    kwargs = ", ".join(f"{name!a}: {_argument(writer, node, value)}" for name, value in node.kwargs)
    declared = [
        f"({format_dtype(t.dtype)}, {writer.sizes(t.shape)}, {writer.sizes(t.strides)}, {t.layout.align})"
        for t in node.declared
    ]
    return f"{op}({_argument(writer, node, node.args)}, {{{kwargs}}}, {format_tuple(declared)}, device)"


def _argument(writer: Writer, node: Opaque, value: Argument) -> str:
    match value:
        case Operand(index):
            return writer.name(node.inputs[index])
        case tuple():
            return f"[{', '.join(_argument(writer, node, item) for item in value)}]"
        case Expr():
            return writer.size(value)
        case DType():
            return format_dtype(value)
        case TorchValue("device"):
            return "device"  # a graph runs on one device, whichever it was traced on
        case TorchValue(kind, name):
            if name not in _TORCH_VALUES.get(kind, ()):
                known = ", ".join(f"{of}({each!r})" for of, names in _TORCH_VALUES.items() for each in names)
                node.fail(f"{node.target} cannot be given {kind}({name!r}). Choose from {known}.")
            return f"torch.{name}"
        case float():
            return format_number(value)
    return ascii(value)

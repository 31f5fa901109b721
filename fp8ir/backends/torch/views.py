"""Views, each of which costs the host half as much as a small kernel's launch."""

from collections.abc import Iterable

from fp8ir.backends.torch.writer import Writer
from fp8ir.ir import Broadcast, Node, Param, Reshape, Size, Slice, Transpose, View, storage


def lower_view(writer: Writer, node: View) -> str | Node:
    base, offset = storage(node)
    if isinstance(base, Param) and base is not node.x:  # a whole chain in one call: an argument's strides are guarded
        name = writer.name(base)
        moved = f", {name}.storage_offset() + {writer.size(offset)}" * (offset != 0)
        return f"{name}.as_strided({writer.sizes(node.shape)}, {writer.sizes(node.type.strides)}{moved})"
    match node:
        case Transpose(x, permutation):
            if list(permutation) == sorted(permutation):
                return x
            return f"{writer.name(x)}.t()" if permutation == (1, 0) else _method(writer, x, "permute", permutation)
        case Reshape(Reshape(x)) | Reshape(x):
            return _method(writer, x, "reshape", node.shape)
        case Broadcast(x):
            return _method(writer, x, "expand", node.shape)
        case Slice(x, axis, start, size, step):
            part = f"{writer.name(x)}.narrow({axis}, {writer.size(start)}, {writer.size((size - 1) * step + 1)})"
            return part if step == 1 else f"{part}[{':, ' * axis}::{step}]"
    raise TypeError(f"{node} is not a primitive")


def _method(writer: Writer, x: Node, name: str, sizes: Iterable[Size]) -> str:
    """Separate arguments are parsed sooner than a tuple."""
    return f"{writer.name(x)}.{name}({', '.join(map(writer.size, sizes)) or '()'})"

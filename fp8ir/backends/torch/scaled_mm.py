"""PyTorch's FP8 matmuls on the GPU, with their operands padded, copied and expanded to what they get right.

They want K innermost, aligned pointers, and K and N in multiples of 16. The CPU's only decodes and multiplies, slowly.
"""

from fp8ir.backends.torch.writer import Code, Writer, format_dtype
from fp8ir.ir import (
    ALL,
    Accumulate,
    Block,
    Broadcast,
    Constant,
    DType,
    Expand,
    Layout,
    Matmul,
    Node,
    Reshape,
    Shape,
    Size,
    reshape,
)
from fp8ir.ir.size import round_up
from fp8ir.ir.target import ADA, HOPPER
from fp8ir.ir.types import ALIGNED, block_grid

_FORMAT_PAIRS = {(DType.e4m3, DType.e4m3), (DType.e4m3, DType.e5m2), (DType.e5m2, DType.e4m3)}
_MULTIPLE, _BLOCK = 16, 128
_BLOCK_SCALED_K = 4 * _BLOCK  # cuBLAS reads the scales of four blocks at once, and is silently wrong with fewer
_BLOCK_SCALED_ROWS = 4  # so that each column of scales is aligned
_MOST_GROUPS = 1023


def lower_scaled_mm(writer: Writer, node: Matmul, result: DType, bias: Node | None) -> Code | None:
    """The product, plus the bias, rounded once to the result's type, if PyTorch has a call for it."""
    formats, arch = (node.a.dtype, node.b.dtype), writer.target.arch
    if arch < ADA or formats not in _FORMAT_PAIRS or node.type.rank != 2:
        return None
    if node.ends:
        groups = node.b.shape[0]
        plain = set(formats) == {DType.e4m3} and result is DType.bf16 and not bias and not node.k_blocks
        few = isinstance(groups, int) and groups <= _MOST_GROUPS
        return _grouped(writer, node, node.ends) if arch == HOPPER and plain and few else None
    if node.k_blocks:
        plain = node.k_blocks == {_BLOCK} and result is not DType.f16 and not bias
        return _by_blocks(writer, node, result) if arch == HOPPER and plain else None
    if _has_tensor_scales(node) or (result is DType.bf16 and node.b.dtype is DType.e4m3):
        return _by_tensor_or_rows(writer, node, result, bias)
    return None


def _has_tensor_scales(node: Matmul) -> bool:
    return all(scale is None or scale.type.numel == 1 for scale in (node.scale_a, node.scale_b))


def _by_tensor_or_rows(writer: Writer, node: Matmul, result: DType, bias: Node | None) -> Code:
    m, k, n = _padded(node, 1, _MULTIPLE, _MULTIPLE)
    arguments = _operands(writer, node, m, k, n)
    if _has_tensor_scales(node):
        singles = [s.x if isinstance(s, Reshape) else s or Constant(1.0) for s in _scales(node)]  # of any rank
        arguments += [_vector(writer, single, single.shape) for single in singles]
    else:
        rows, columns = _regridded(node, (1, ALL), (ALL, 1))
        arguments += [_laid_out(writer, rows, (m, 1)), _vector(writer, columns, (1, n))]
    arguments += [f"bias={_laid_out(writer, bias, (n,))}"] if bias else []
    arguments += [f"out_dtype={format_dtype(result)}"] + ["use_fast_accum=True"] * (node.accumulate is Accumulate.FAST)
    return Code(_call(writer, node, "torch._scaled_mm", arguments, m, n), "torch._scaled_mm")


def _by_blocks(writer: Writer, node: Matmul, result: DType) -> Code:
    """1x128 scales, with 128x128 or 128x1. The padding has zeros for values and scales."""
    width = _BLOCK if node.block_b[1:] in ((), (ALL,), (_BLOCK,)) else 1
    m, k, n = _padded(node, _BLOCK_SCALED_ROWS, _BLOCK_SCALED_K, max(width, _MULTIPLE))
    scale_a, scale_b = _regridded(node, (1, _BLOCK), (_BLOCK, width))
    arguments = [
        *_operands(writer, node, m, k, n),
        _laid_out(writer, scale_a, (m, k // _BLOCK), (0, 1)),
        _laid_out(writer, scale_b, (k // _BLOCK, n // width), (0, 1) if width == _BLOCK else None),
        format_dtype(result),
    ]
    return Code(_call(writer, node, "runtime.block_scaled_mm", arguments, m, n), "torch._scaled_mm")


def _grouped(writer: Writer, node: Matmul, ends: Node) -> Code:
    m, k, n = _padded(node, 1, _MULTIPLE, _MULTIPLE)
    rows, columns = _regridded(node, (1, ALL), (1, ALL, 1))
    groups, _, width = node.b.shape
    arguments = [
        *_operands(writer, node, m, k, n),
        _laid_out(writer, reshape(rows, (m,)), (m,)),
        _laid_out(writer, reshape(columns, (groups, width)), (groups, n)),
        writer.name(ends),
        f"fast={node.accumulate is Accumulate.FAST}",
    ]
    return Code(_call(writer, node, "runtime.scaled_grouped_mm", arguments, m, n), "torch._scaled_grouped_mm")


def _padded(node: Matmul, *multiples: int) -> list[Size]:
    sizes = (*node.a.shape, node.b.shape[-1])
    return [round_up(size, multiple) for size, multiple in zip(sizes, multiples, strict=True)]


def _operands(writer: Writer, node: Matmul, m: Size, k: Size, n: Size) -> list[str]:
    k_innermost = (1, 2, 0) if node.ends else (0, 1)
    return [_laid_out(writer, node.a, (m, k)), _laid_out(writer, node.b, (*node.b.shape[:-2], k, n), k_innermost)]


def _scales(node: Matmul) -> tuple[Node | None, Node | None]:
    return node.scale_a, node.scale_b


def _regridded(node: Matmul, *wanted: Block) -> list[Node]:
    """Each operand's scales, repeated to one for each of these finer blocks."""
    result: list[Node] = []
    for x, scale, block, fine in zip(
        (node.a, node.b), _scales(node), (node.block_a, node.block_b), wanted, strict=True
    ):
        grid = block_grid(x.shape, fine)
        if scale is None:
            result.append(Broadcast(Constant(1.0), grid))
        elif scale.shape == grid:
            result.append(scale)
        else:
            result.append(
                Expand(scale, tuple(old and old // (new or old) for old, new in zip(block, fine, strict=True)), grid)
            )
    return result


def _laid_out(writer: Writer, x: Node, shape: Shape, order: tuple[int, ...] | None = None) -> str:
    """What is known to be right costs no look at run time. The stride of an axis of one element is never known."""
    strides = Layout.dense(shape, order).strides
    known = all(isinstance(size, int) and size > 1 for size in shape)
    if known and (x.shape, x.type.strides) == (shape, strides) and x.type.layout.align >= ALIGNED:
        return writer.name(x)
    return f"runtime.laid_out({writer.name(x)}, {writer.sizes(shape)}, {writer.sizes(strides)})"


def _vector(writer: Writer, x: Node, shape: Shape) -> str:
    """Of scales by tensor or by column, PyTorch asks only that they be contiguous."""
    contiguous = all(size == 1 or stride == 1 for size, stride in zip(x.shape, x.type.strides, strict=True))
    if x.shape == shape and contiguous and x.type.layout.align >= ALIGNED:
        return writer.name(x)
    return _laid_out(writer, x, shape)


def _call(writer: Writer, node: Matmul, function: str, arguments: list[str], m: Size, n: Size) -> str:
    """The call on operands padded to m rows and n columns, and its result without the padding."""
    text = f"{function}(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"
    if m != node.shape[0]:
        text = f"runtime.first_rows({text}, {writer.size(node.shape[0])})"
    if n != node.shape[1]:
        text = f"runtime.copy({text}[:, :{writer.size(node.shape[1])}], {writer.sizes(node.type.strides)})"
    return text

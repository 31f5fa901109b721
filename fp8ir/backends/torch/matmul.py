"""Matmuls as one call with their bias and rounding where that is right, else by way of simpler matmuls."""

from fp8ir.backends.torch.pointwise import HALVES, converted
from fp8ir.backends.torch.scaled_mm import lower_scaled_mm
from fp8ir.backends.torch.writer import Code, Writer
from fp8ir.ir import Broadcast, Cast, DType, Map, Matmul, Node, apply, reshape, spread
from fp8ir.ir.target import AMPERE


def lower_matmul(writer: Writer, node: Matmul) -> Code | Node:
    """The matmul with its own, wide result."""
    if code := lower_scaled_mm(writer, node, DType.f32, None):
        return code
    operands, final_scales = _without_scales(node)
    if not node.ends and (node.scale_a or node.scale_b):
        result: Node = Matmul(operands[0], operands[1], accumulate=node.accumulate)
        for scale in filter(None, final_scales):
            result = apply("mul", result, scale)
        return result
    dtype = DType.bf16 if operands[0].dtype.is_fp8 else operands[0].dtype  # which holds every FP8 value
    if writer.target.arch < AMPERE or node.type.rank > 3:
        dtype = node.dtype
    a, b = (converted(writer.name(x), x.dtype, dtype) for x in operands)
    if node.ends:
        function = "grouped_rows" if node.groups_rows else "grouped_sums"
        rest = ", ".join(writer.name(x) if x else "None" for x in (node.ends, *final_scales))
        return Code(f"runtime.{function}({a}, {b}, {rest})", "grouped torch.matmul")
    return Code(f"runtime.matmul({a}, {b})", "torch.mm" if node.type.rank == 2 else "torch.matmul")


def lower_rounded_matmul(writer: Writer, node: Cast | Map) -> Code | None:
    """A matmul, perhaps a bias, and one rounding to 16 bits in one call, if the node ends such a chain."""
    if node.dtype not in HALVES:
        return None
    total = node.x if isinstance(node, Cast) else node
    if total is not node and (total.dtype is not DType.f32 or not writer.has_one_reader(total)):
        return None
    match total:
        case Matmul() as product:
            bias = None
        case Map("add", (Matmul() as product, addend) | (addend, Matmul() as product)):
            bias = _as_bias(addend, product, node.dtype)
            if bias is None or total.shape != product.shape or not writer.has_one_reader(product):
                return None
        case _:
            return None
    if 0 in product.b.shape:
        return None
    if code := lower_scaled_mm(writer, product, node.dtype, bias):
        return code
    if product.a.dtype is not node.dtype or product.ends or (bias and product.type.rank > 2):
        return None
    function = "torch.addmm" if bias else "torch.mm" if product.type.rank == 2 else "torch.matmul"
    operands = ", ".join(writer.name(x) for x in (bias, product.a, product.b) if x)
    call = f"runtime.summed_in_f32({function}, {operands})" if writer.on_gpu else f"{function}({operands})"
    return Code(call, function)


def _as_bias(addend: Node, product: Matmul, dtype: DType) -> Node | None:
    """The addend as a vector of this type with one element a column, if it is one."""
    while isinstance(addend, Broadcast) or (isinstance(addend, Cast) and addend.to is DType.f32):
        addend = addend.x
    row = product.shape[-1:]
    is_row = addend.shape[-1:] == row and addend.type.numel == row[0]
    return reshape(addend, row) if is_row and addend.dtype is dtype else None


def _without_scales(node: Matmul) -> tuple[list[Node], list[Node | None]]:
    """The operands, and their scales on the finished sum. One that changes along K dequantizes its operand."""
    operands: list[Node] = []
    final_scales: list[Node | None] = []
    for x, scale, block, k in (node.a, node.scale_a, node.block_a, -1), (node.b, node.scale_b, node.block_b, -2):
        each = scale and spread(scale, block, x.shape)
        if each and block[k]:
            operands.append(apply("mul", x, each))
            final_scales.append(None)
        else:
            operands.append(Cast(x, DType.f32) if node.k_blocks else x)
            final_scales.append(each)
    return operands, final_scales

"""Constants, casts and maps as PyTorch expressions that round as the IR says, on every version and device."""

from fp8ir.backends.torch.writer import Writer, format_dtype, format_number, is_row_major, spare
from fp8ir.ir import POINTWISE, Constant, DType, Expr, Map, Node, Overflow
from fp8ir.ir.pointwise import Signature

HALVES = (DType.bf16, DType.f16)
_EXACT = frozenset(name for name, row in POINTWISE.items() if not row.transcendental)
_ROUNDS_ONCE = _EXACT - {"sqrt", "shl", "shr"} | {"exp", "log", "tanh", "sigmoid", "silu"}
"""PyTorch computes these on 16-bit floats in f32. Its erf and rsqrt, for example, are rougher there."""
_TAKES_A_NUMBER = frozenset(["add", "sub", "mul", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"])
"""Not div, which CUDA turns into a product with the reciprocal, nor pow, which has special cases."""
_SILU = "nn.functional.silu"  # which takes no `out`
_WITH_A_NUMBER = {"max": "clamp_min", "min": "clamp_max"}


def lower_constant(writer: Writer, node: Constant) -> str:
    if not isinstance(node.value, Expr):
        return _scalar(format_number(node.of.round(node.value)), node.of)
    exact = DType.f64 if node.of.is_float else DType.i64
    if node.of is DType.f32:  # filling rounds once
        exact = node.of
    return converted(_scalar(writer.size(node.value), exact), exact, node.of)


def _scalar(text: str, dtype: DType) -> str:
    """Made at each call: a tensor kept between calls would be unsafe under CUDA graph capture and on other streams."""
    return f"torch.full((), {text}, dtype={format_dtype(dtype)}, device=device)"


def _operand(writer: Writer, number: float, dtype: DType) -> str:
    """A constant that is only read. The CPU has no streams, so there one tensor serves all calls."""
    text = format_number(number)
    if writer.on_cpu:
        return writer.define("number", f"torch.full((), {text}, dtype={format_dtype(dtype)}, device='cpu')")
    return _scalar(text, dtype)


def converted(text: str, source: DType, to: DType, overflow: Overflow = Overflow.NONFINITE) -> str:
    """What `Cast` means, of an expression. Between equal types other than FP8, it is the expression itself."""
    if source.is_fp8 and (to.is_fp8 or not to.is_float):
        text, source = f"{text}.float()", DType.f32
    if source is to:
        return text
    if to.is_float and to.itemsize < 4 and not DType.f32.holds(source):
        text, source = f"rounding.round_to_odd({text})", DType.f32
    elif to.is_fp8 and (not source.is_float or source.format.largest < to.format.largest):
        text, source = f"{text}.float()", DType.f32
    elif source.is_float and not to.is_float and to is not DType.i1:
        text = f"runtime.truncated({text})"  # from there it wraps, which a direct cast leaves to the processor
    if overflow is Overflow.SATURATE:
        text = f"torch.clamp({text}, {-to.format.largest}, {to.format.largest}{spare(source)})"
    elif to is DType.e4m3:
        return f"rounding.e4m3_or_nan({text})"
    if to is DType.e8m0:
        return f"runtime.e8m0({text})"
    if to is DType.f32:
        return f"{text}.float()"
    return f"{text}.to(dtype={format_dtype(to)})"  # by name, it is parsed sooner


def lower_map(writer: Writer, node: Map) -> str:
    row = POINTWISE[node.fn]
    if (bounds := _as_clamp(writer, node)) is not None:
        return bounds
    numbers = list(node.numbers)
    if node.fn in ("add", "mul", "max", "min") and isinstance(numbers[0], Constant):
        numbers.reverse()
    number = literal(numbers[-1]) if node.fn in _TAKES_A_NUMBER else None
    working = _working_dtype(writer, node, numbers)
    if writer.on_cpu and working is DType.f32 and node.fn not in _WITH_A_NUMBER:
        number = None  # making a tensor of it and converting that would double a small op's time
    if number is not None and working is not DType.i1:
        function = _WITH_A_NUMBER.get(node.fn, row.aten)
        operands = [*_tensors(writer, numbers[:-1], working), format_number(number)]
    elif node.fn == "div" and literal(numbers[0]) == 1:
        function, operands = "reciprocal", _tensors(writer, numbers[1:], working)
    else:
        function = _SILU if node.fn == "silu" else row.aten
        operands = [*map(writer.name, node.args[: -len(numbers)]), *_tensors(writer, numbers, working)]
    if row.signature is Signature.COMPARE:
        return f"torch.{function}({', '.join(operands)})"
    text = f"torch.{function}({', '.join(operands)}{spare(working) * (function != _SILU)})"
    if working.itemsize > node.compute_dtype.itemsize:
        text, working = converted(text, working, node.compute_dtype), node.compute_dtype
    return converted(text, working, node.to)


def _as_clamp(writer: Writer, node: Map) -> str | None:
    """min(max(x, low), high) in one call."""
    match node:
        case Map("min", (Map("max", (x, low)) as inner, high)) if writer.has_one_reader(inner):
            bounds = [literal(bound) for bound in (low, high) if _fits(bound, x.dtype)]
            if x.dtype is inner.to is node.to and x.dtype.is_float and len(bounds) == 2 and None not in bounds:
                numbers = ", ".join(format_number(bound) for bound in bounds if bound is not None)
                return f"torch.clamp({writer.name(x)}, {numbers}{spare(x.dtype)})" + ".contiguous()" * (
                    not is_row_major(x)
                )
    return None


def _working_dtype(writer: Writer, node: Map, numbers: list[Node]) -> DType:
    """The type to call PyTorch on: the operands' own where that gives the same rounding, else the wide one."""
    if node.fn == "sqrt" and not writer.on_gpu:
        return DType.f64  # MKL's f32 root is often one ulp off
    if node.fn == "abs" and numbers[0].dtype in HALVES and writer.on_gpu:
        return numbers[0].dtype  # a wide copy would outlive it, where an amax takes its place
    signature = POINTWISE[node.fn].signature
    narrow = numbers[0].dtype if signature is Signature.COMPARE else node.to
    if narrow.is_fp8 or node.fn not in _ROUNDS_ONCE or narrow.itemsize > node.compute_dtype.itemsize:
        return node.compute_dtype
    if narrow is DType.i1 and signature is Signature.NUMBER:
        return node.compute_dtype
    scaled = node.fn == "mul" and literal(numbers[1]) is not None and node.compute_dtype is DType.f32
    fit = all(_fits(x, narrow) for x in (numbers[:1] if scaled else numbers))  # a factor is kept in f32
    return narrow if fit else node.compute_dtype


def _tensors(writer: Writer, operands: list[Node], dtype: DType) -> list[str]:
    """Operands that PyTorch promotes to this type. One with axes decides, and a GPU widens the rest as it reads them.

    A CPU would copy them for each op.
    """
    deciding = [x for x in operands if x.shape] or operands
    leader = next((x for x in deciding if x.dtype is dtype), deciding[-1])
    texts = []
    for x in operands:
        if (number := literal(x)) is not None:
            texts.append(_operand(writer, number, dtype))
        elif x is leader or x.dtype.is_fp8 or x.dtype is DType.i1 or not writer.on_gpu or writer.is_converted(x, dtype):
            texts.append(writer.name_as(x, dtype))
        else:
            texts.append(writer.name(x))
    return texts


def literal(node: Node) -> float | None:
    return node.of.round(node.value) if isinstance(node, Constant) and not isinstance(node.value, Expr) else None


def _fits(node: Node, dtype: DType) -> bool:
    number = literal(node)
    return dtype.holds(node.dtype) or (number is not None and dtype.round(number) == number)

"""The kinds of step other than matmuls. Each takes the builder and a value, adds steps that read it, and gives one."""

import numpy as np
import torch

from fp8ir.ir import POINTWISE
from fp8ir.ir.pointwise import Signature
from tests.fuzz.builder import is_moderate, magnitude, quantum
from tests.fuzz.inputs import CODES, E8M0, F32, FLOATS, INTEGERS
from tests.fuzz.program import Undecided

NUMBERS = (2, 1, 0, -1, 3, 0.5, 1.0, 0.0, -0.0, 0.1, 448.0, -448.0, 1e-12, 57344.0, 300, 1e-40, 1e38, "inf", "nan")
BLOCKS = ("row", "tensor", "column", (1, 128), (128, 128), (1, 32), (32, 1), (2, 3), (None, 8), (16,))
_ULPS = 4


def _last_bits(ideal, *_):
    return _ULPS * ideal.abs()


def _exact_root(x):
    with np.errstate(invalid="ignore"):
        return torch.tensor(np.sqrt(x.cpu().numpy()), device=x.device)


def table_function(p, x):
    """A row of `POINTWISE`, so that a new one is tested with no change here."""
    fn, row = p.pick(*POINTWISE.items())
    x = p.real(x) if row.signature is Signature.FLOAT else p.number(x)
    if row.signature is Signature.INTEGER and p[x].is_floating_point():
        x = cast_to_integer(p, x)
    operands = [
        x,
        *(p.partner(x, p[x].dtype if row.signature is Signature.INTEGER else None) for _ in "ab"[: row.arity - 1]),
    ]
    if row.signature is Signature.SELECT:
        operands[0] = p.step("{0} > 0", x)
    code = f"torch.ops.aten.{row.aten}({', '.join(f'{{{i}}}' for i in range(row.arity))})"
    if row.transcendental:
        operands = [
            p.step(f"{{0}}.to({p[x].dtype})", each) if p[each].dtype != p[x].dtype else each for each in operands
        ]
        return p.step(code, *operands, slack=_last_bits, reads_zero_signs=True)
    if fn == "sqrt":  # PyTorch's own is not always correctly rounded, in float64 either
        return p.step(code, x, ideal=_exact_root, slack=lambda *_: 0)
    return p.step(code, *operands, keeps_zero_signs=fn not in ("max", "min"), reads_zero_signs=fn == "div")


def arithmetic(p, x):
    x, operator = p.number(x), p.pick("+", "*", "-", "/", "*", "+", "<", "==")
    other = p.pick("{1}", "{1}", "{1}", f"({p.pick(*NUMBERS)})", f"({p.pick(*NUMBERS)})", "{0}.shape[0]")
    code = f" {operator} ".join(["{0}", other][:: p.pick(1, 1, -1)])
    return p.step(code, x, *([p.partner(x)] if other == "{1}" else []), reads_zero_signs=operator == "/")


def pointwise(p, x):
    x, (low, high) = p.number(x), (p.pick(*NUMBERS), p.pick(*NUMBERS))
    code = p.pick(
        "{0}.relu()", f"{{0}}.clamp({low}, {high})", f"{{0}}.clamp(min={low})", f"{{0}}.clamp_max({high})",
        "{0}.sign()", "{0}.square()", "{0} ** 3", "{0}.reciprocal()", "{0}.isnan()", "{0}.isinf()", "{0}.isfinite()",
        "{0}.nan_to_num()", "{0}.nan_to_num(1, 2, -3)", "{0}.logical_not()", "~{0}", "F.relu6({0})", "F.hardtanh({0})",
        "F.leaky_relu({0}, 0.1)", f"torch.where({{0}} > 1, {{0}}, {low})", f"{{0}}.masked_fill({{0}} < 0, {low})",
        f"torch.full_like({{0}}, {low})", "{0} + torch.arange({0}.shape[-1], device={0}.device)",
        "{0}.logical_xor({0} > 1)", "({0} * 1) >> 2", "{0} & 5",
    )  # fmt: skip
    is_extreme = any(word in code for word in ("relu(", "relu6", "clamp", "hardtanh", "sign"))
    return p.step(code, x, keeps_zero_signs=not is_extreme, reads_zero_signs="reciprocal" in code)


def activation(p, x):
    code = p.pick(
        "F.gelu({0})", "F.gelu({0}, approximate='tanh')", "F.softplus({0})", "F.mish({0})", "F.elu({0})", "F.selu({0})",
        "F.celu({0}, 2.0)", "F.hardswish({0})", "F.hardsigmoid({0})", "F.logsigmoid({0})",
        "{0}.abs() ** 1.5", "2 ** {0}",
        "torch.addcmul({0}, {0}, {0}, value=0.5)", "torch.add({0}, {0}, alpha=3)",
    )  # fmt: skip
    return p.step(code, p.real(x), slack=lambda ideal, x: 2 * _ULPS * (ideal.abs() + x.abs()), only_if=is_moderate)


def settle(p, x):
    """A rounding that may leave one value of a range, so that the program can go on."""
    return p.step(p.pick("({0} * 4).round()", "{0}.bfloat16()", "({0} + 0.3).floor()"), x, monotonic=True)


def cast(p, x):
    to = p.pick(*FLOATS, *CODES, E8M0, torch.bool)
    if to in CODES and p.one_in(2):
        largest, x = torch.finfo(to).max, p.real(x)
        return p.step(f"{{0}}.clamp({-largest}, {largest}).to({to})", x)
    spellings = (
        [f"ops.cast({{0}}, {to})", f"ops.cast({{0}}, {to}, 'nonfinite')"] if to not in (E8M0, torch.bool) else []
    )
    return p.step(p.pick(f"{{0}}.to({to})", f"{{0}}.to({to})", *spellings), x)


def cast_to_integer(p, x):
    """PyTorch leaves a float that is out of range to the processor."""
    to = p.pick(*INTEGERS)
    if p[x].is_floating_point():
        x = p.step(
            f"{{0}}.nan_to_num().clamp({0 if to is torch.uint8 else -100}, 100)", p.number(x), keeps_zero_signs=False
        )
    return p.step(f"{{0}}.to({to})", x)


def bitcast(p, x):
    to = p.pick(*(dtype for dtype in (*FLOATS, *CODES, E8M0, *INTEGERS[:-1]) if dtype.itemsize == p[x].itemsize))
    copy = ".clone()" * (p[x].dtype is torch.bool)  # or a write could leave bytes that are neither true nor false
    return p.step(f"{{0}}.view({to}){copy}", x, only_if=lambda x: not x.isnan().any(), reads_zero_signs=True)


def _axes(p, x):
    return p.pick(p.axis(x), p.axis(x), p.axis(x), tuple(range(p[x].dim())), tuple(range(p[x].dim()))[::2])


def extreme(p, x):
    x, keep = p.number(x), f"keepdim={not p.one_in(3)}"
    code = p.pick(
        f"amax({_axes(p, x)}, {keep})", f"abs().amax({_axes(p, x)}, {keep})", f"amin({_axes(p, x)}, {keep})",
        f"max({p.axis(x)}, {keep}).values", f"aminmax(dim={p.axis(x)}).min", "min()",
        f"any({p.axis(x)}, {keep})", f"all({p.axis(x)}, {keep})",
    )  # fmt: skip
    return p.step("{0}." + code, x, keeps_zero_signs=False)


def total(p, x):
    x, axes, keep, fn = p.number(x), _axes(p, x), not p.one_in(3), p.pick("sum", "sum", "mean")
    code = f"{{0}}.{fn}({axes}, keepdim={keep})"
    if not p[x].is_floating_point():
        return p.step(code, x)

    def slack(ideal, x):
        sizes, count = getattr(magnitude(x), fn)(axes, keepdim=keep), x.numel() // max(1, ideal.numel())
        return sizes * (0 if fn == "sum" and (sizes < quantum(x) * 2**24).all() else min(count, 256) + 1)

    return p.step(code, x, slack=slack, only_if=is_moderate)


def normalize(p, x):
    x, axis = p.real(x), p.axis(x)
    code = p.pick(
        "F.rms_norm({0}, {0}.shape[-1:], eps=0.5)", "F.layer_norm({0}, {0}.shape[-1:], eps=0.5)",
        "F.rms_norm({0}, {0}.shape[-1:], {1}, 0.5)", "F.layer_norm({0}, {0}.shape[-1:], {1}, {1}, 0.5)",
        f"{{0}}.softmax({axis})", f"{{0}}.log_softmax({axis})", f"{{0}}.var({axis})", f"{{0}}.norm(dim={axis})",
        f"{{0}}.std({axis}, correction=0)", f"{{0}}.logsumexp({axis})", f"F.glu({{0}}, {axis})",
    )  # fmt: skip
    operands = [x, *([p.input(p[x].shape[-1:], p[x].dtype, "small")] if "{1}" in code else [])]

    def slack(ideal, x, *_):
        return 32 * (ideal.abs() + 1) * (1 + magnitude(x).max()) if x.numel() else 1

    if "logsumexp" in code:  # which rounds after each of its steps
        operands = [p.step("{0}.float()", x)]
    return p.step(code, *operands, slack=slack, only_if=lambda x, *_: is_moderate(x, limit=100))


def against_own_extreme(p, x):
    """Whole rows or groups of them meet their own reduction."""
    x, axis = p.number(x), p.axis(x)
    if group := p.pick(0, 0, *(size for size in (2, 8, 32, 128) if p[x].shape[-1] % size == 0)):
        x, axis = p.step(f"{{0}}.unflatten(-1, (-1, {group}))", x), -1
    x = p.step(f"{{0}} - {{0}}.amax({axis}, keepdim=True)", x, keeps_zero_signs=False)
    return p.step("{0}.flatten(-2)", x) if group else x


def quantize(p, x):
    x, block, to = p.real(x), p.pick(*BLOCKS), p.pick(*CODES)
    if p.one_in(2):
        x, largest = p.step("{0}.float()", x), torch.finfo(to).max
        scale = p.step(f"{{0}}.abs().amax({_axes(p, x)}, keepdim=True).clamp(min=1e-12) / {largest}", x)
        return p.step(f"({{0}} / {{1}}).clamp({-largest}, {largest}).to({to})", x, scale)
    call = f"ops.quantize({{0}}, {block!r}, {to}, scale_dtype={p.pick(F32, F32, torch.bfloat16, E8M0)})"
    scale, codes = p.step(f"{call}[1]", x), p.step(f"{call}[0]", x)
    return p.step(f"ops.dequantize({{0}}, {{1}}, {block!r}, {p.pick(*FLOATS)})", codes, scale) if p.one_in(3) else codes


def quantize_group(p, x):
    """Several tensors, each with its own scale, as a list or packed."""
    x, to = p.real(x), p.pick(*CODES)
    if p.one_in(2):
        other = p.input(p.shape(p.pick(1, 2)), p[x].dtype)
        return p.step(f"ops.grouped_quantize([{{0}}, {{1}}, {{0}}], {to}, packed=True)[{p.pick(0, 0, 1)}]", x, other)
    ends = p.step("{0}.abs().cumsum(0)", p.input([p.pick(2, 1, 5)], torch.int64, "small"))
    codes, scales = (p.step(f"ops.grouped_quantize({{0}}, {to}, ends={{1}})[{i}]", x, ends) for i in (0, 1))
    return p.step(f"ops.grouped_dequantize({{0}}, {{1}}, {p.pick(*FLOATS)}, ends={{2}})", codes, scales, ends)


def sibling(p, _):
    """Work on another argument, which may share a launch."""
    return cast(p, p.input(p.shape(p.pick(2, 1, 3))))


def _part(p, x, axis):
    size = p[x].shape[axis]
    part = p.pick(
        "1:",
        ":-1",
        "::2",
        "1::3",
        f"{size // 2}:",
        f":{size // 2}",
        "-2:",
        ":32",
        "32:",
        "0",
        "-1",
        f"{{0}}.shape[{axis}] // 2:",
    )
    return "{0}[" + ":, " * (axis % p[x].dim()) + part + "]"


def move(p, x):
    axis, other = p.axis(x), p.axis(x)
    factor = p.pick(*(size for size in (1, 2, 3, 4, 32, 128) if p[x].shape[axis] % size == 0))
    code = p.pick(
        f"{{0}}.transpose({axis}, {other})", _part(p, x, axis), _part(p, x, axis), "{0}.mT", "{0}.contiguous()",
        "{0}.mT.contiguous()", "{0}.clone()", "{0}.flatten(0, -2)", "{0}.flatten(-2)", "{0}.flatten()",
        f"{{0}}.unflatten({axis}, (-1, {factor}))", f"{{0}}.unflatten({axis}, ({factor}, -1))",
        "{0}.reshape({0}.shape[-1], -1)", f"{{0}}.unsqueeze({axis})", "{0}.squeeze()", f"{{0}}.movedim({axis}, 0)",
        "{0}.expand(2, *{0}.shape)", f"{{0}}.repeat_interleave({p.pick(2, 3, 32)}, {axis})", "{0}.repeat(2, 1, 2)",
        f"{{0}}.chunk({p.pick(2, 3)}, {axis})[-1]", f"{{0}}.split(3, {axis})[0]", f"{{0}}.unbind({axis})[-1]",
        f"F.pad({{0}}, ({p.pick(0, 1, 32, -1)}, {p.pick(3, 0, 32, -1)}))", "F.pad({0}, (0, 0, 1, 2))",
        "F.pad({0}, (0, 0, 0, -{0}.shape[-2] % 16))", "{0}[..., :1].expand_as({0})",
    )  # fmt: skip
    return p.step(code, x, only_if=lambda x: x.numel() or "split" not in code)  # PyTorch cannot trace that


def halves(p, x):
    return p.step(f"torch.{p.pick('mul', 'sub')}(*{{0}}.chunk(2, {p.axis(x)}))", p.number(x))


def join(p, x):
    axis, fn, shape = p.axis(x), p.pick("cat", "cat", "stack"), list(p[x].shape)
    if fn == "cat" and p.one_in(2):
        shape[axis] = p.size(p[x].numel() // max(1, shape[axis]))
    other = p.input(shape, None if p.one_in(4) else p[x].dtype)
    parts = p.pick("{0}, {1}", "{1}, {0}", "{0}, {1}, {0}", "{1}, {0}, {0}, {1}")
    return p.step(f"torch.{fn}([{parts}], {axis})", x, other)


def index(p, x):
    axis, indices = p.axis(x), p.input(p.shape(1)[:1] if p[x].numel() < 64 else [3], p.pick(*INTEGERS[:2]))
    if p.one_in(3):
        edges = f"torch.arange(-2, {p.pick(3, 0, 7)}, device={{0}}.device)"
        return p.step(f"torch.bucketize({{0}}.contiguous(), {edges}, right={p.one_in(2)})", p.number(x))
    picked = p.pick(
        f"{{0}}.index_select({axis}, {{1}}.clamp(0, {{0}}.shape[{axis}] - 1))",
        "{0}[{1}.clamp(0, {0}.shape[0] - 1)]",
        "{0}[..., {1}.clamp(0, {0}.shape[-1] - 1)]",
    )
    return p.step(picked, x, indices, only_if=lambda x, _: x.numel())


def write(p, x):
    """In place, through a view, perhaps into an argument."""
    x = p.number(x)
    target = p.step(_part(p, x, p.axis(x)), x) if p.one_in(2) else x
    other = p.step("{0}.clone()", p.partner(target, p[x].dtype))
    code = p.pick("{0}.mul_(2)", "{0}.add_({1})", "{0}.copy_({1})", "{0}.fill_(1)", "torch.mul({0}, {1}, out={0})")
    if torch.broadcast_shapes(p[other].shape, p[target].shape) != p[target].shape:
        raise Undecided
    p.step(code, target, other, writes=True)
    return x


def fallback(p, x):
    """Ops that the IR lacks."""
    return p.step(p.pick(f"{{0}}.flip({p.axis(x)})", f"{{0}}.roll(1, {p.axis(x)})", "{0}.tril()"), p.number(x))

"""Steps that multiply matrices: every recipe, spelling and grouping."""

import torch

from fp8ir.ir.types import block_grid
from tests.fuzz.builder import is_moderate, magnitude, quantum
from tests.fuzz.inputs import BF16, CODES, E8M0, F16, F32
from tests.fuzz.program import Undecided
from tests.fuzz.steps import move

RECIPES = ((1, None), (None, None), (1, 128), (128, 128), (1, 32), (1, None), (None, 1), (2, 64))
_TENSOR_CORE_BITS, _FLOAT32_BITS = 13, 24


def _slack(bits, factors=lambda a, b: (a, b), product=torch.matmul):
    """Nothing, where every partial sum fits in the accumulator's bits."""

    def slack(ideal, *operands):
        a, b = factors(*operands)
        sizes = product(magnitude(a), magnitude(b), *operands[-1:] * (product is _grouped))
        is_exact = (sizes < quantum(a) * quantum(b) * 2**bits).all()
        return sizes * (0 if is_exact else 64 * 2.0 ** (_FLOAT32_BITS - bits))

    return slack


def _matrix(p, x):
    if p[x].dim() not in (2, 3, 4):
        raise Undecided
    return x


def _weight(p, x, batch, dtype, values):
    """[..., K, N], usually stored as [..., N, K]."""
    k = p[x].shape[-1]
    n = p.size(max(k * max(1, *batch, 1), p[x].numel() // max(1, k)) // 2)
    if p.one_in(4):
        return p.input((*batch, k, n), dtype, values)
    return p.step("{0}.mT", p.input((*batch, n, k), dtype, values))


def _codes(p, x):
    """Usually small whole numbers, whose sums are exact."""
    if p[x].dtype in CODES and p.one_in(2):
        return x
    return p.step(f"{{0}}.clamp(-3, 3).round().to({p.pick(*CODES)})", p.real(x), keeps_zero_signs=False)


def _scale(p, codes, block, values, dtype=F32):
    block = (*[p.pick(1, 1, None)] * (p[codes].dim() - 2), *block)
    return p.input(block_grid(p[codes].shape, block), dtype, values), block


def _spread(scale, block, shape):
    for axis, step in enumerate(block):
        scale = scale.repeat_interleave(step, axis).narrow(axis, 0, shape[axis]) if step else scale
    return scale


def plain(p, x):
    """Of floats, or with only the weight in FP8."""
    x = _matrix(p, p.real(x))
    x = p.step("{0}.clamp(-8, 8).round().bfloat16()", x, keeps_zero_signs=False) if p.one_in(2) else x
    is_fp8 = p[x].itemsize == 2 and not p.one_in(4)
    w = _weight(p, x, p[x].shape[:-2] if p.one_in(3) else (), p.pick(*CODES) if is_fp8 else p[x].dtype, "small")
    if is_fp8:
        w = _dequantize(p, w, p.pick(*RECIPES)[::-1], p.pick(F32, p[x].dtype))
        w = p.step(f"{{0}}.to({p[x].dtype})", w)
    bits = _TENSOR_CORE_BITS if is_fp8 else _FLOAT32_BITS  # `x` may be dequantized too
    if p.one_in(4):
        bias, slack = (
            p.input(p[w].shape[-1:], p[x].dtype, "small"),
            _slack(min(bits, _FLOAT32_BITS - 4), lambda a, b, _: (a, b)),
        )
        code = "F.linear({0}, {1}.mT, {2})" if p[x].dim() == 2 else "torch.baddbmm({2}, {0}, {1})"
        return p.step(code, x, w, bias, slack=slack, only_if=lambda x, *_: is_moderate(x) and quantum(x) >= 2**-4)
    code = p.pick("{0} @ {1}", "torch.einsum('...ik,...kj->...ij', {0}, {1})", "F.linear({0}, {1}.mT)")
    return p.step(code, x, w, slack=_slack(bits), only_if=is_moderate)


def _grouped(a, b, ends):
    """By definition: a mask picks each group's rows, columns or range of K."""
    ends = ends.clamp(min=0).cummax(0).values
    count = a.shape[0] if b.dim() == 3 else b.shape[-1] if a.dim() == 3 else a.shape[-1]
    own = torch.bucketize(torch.arange(count, device=a.device), ends, right=True)
    masks = own == torch.arange(len(ends), device=a.device)[:, None]
    if a.dim() == b.dim():
        return torch.stack([a[:, mask] @ b[mask] for mask in masks])
    return torch.where(masks[:, :, None] if b.dim() == 3 else masks[:, None], a @ b, 0).sum(0)


def scaled(p, x):
    a = _codes(p, _matrix(p, x))
    rank, out, values = p[a].dim(), p.pick(F32, BF16, F16), p.pick("powers", "powers", "powers", "positive")
    spelling = p.pick("ops", "ops", "torch", "grouped") if rank == 2 else p.pick("ops", "ops", "grouped")
    if spelling == "grouped":
        groups = p[a].shape[0] if rank > 2 else p.pick(2, 1, 3, 5)
        batch = (groups,) if rank == 2 and not p.one_in(3) else ()
    else:
        batch = p[a].shape[:-2] if p.one_in(2) else ()
    b = _weight(p, a, batch, p.pick(*CODES), "small")
    recipes = RECIPES[:2] if spelling == "torch" else RECIPES
    scale_a, block_a = _scale(p, a, p.pick(*recipes), values)
    scale_b, block_b = _scale(p, b, p.pick(*recipes)[::-1], values)
    operands, product, fast = [a, b, scale_a, scale_b], torch.matmul, p.one_in(4)
    options = f"{block_a}, {block_b}, out_dtype={out}, fast_accum={fast}"
    if spelling == "torch":
        code = f"torch._scaled_mm({{0}}, {{1}}, {{2}}, {{3}}, out_dtype={out}, use_fast_accum={fast})"
    elif spelling == "ops":
        code = f"ops.scaled_matmul({{0}}, {{1}}, {{2}}, {{3}}, {options})"
    else:
        code, product = f"ops.grouped_matmul({{0}}, {{1}}, {{2}}, {{3}}, {{4}}, {options})", _grouped
        operands.append(p.input([groups], p.pick(torch.int32, torch.int64), "ends"))

    def factors(a, b, scale_a, scale_b, *_):
        return a * _spread(scale_a, block_a, a.shape), b * _spread(scale_b, block_b, b.shape)

    def ideal(*operands):
        return product(*factors(*operands), *operands[4:])

    return p.step(code, *operands, ideal=ideal, slack=_slack(_TENSOR_CORE_BITS, factors, product))


def _dequantize(p, codes, recipe, dtype):
    """By powers of two, so that dropping the product's rounding changes nothing."""
    scale, block = _scale(p, codes, recipe, "powers", p.pick(dtype, dtype, E8M0))
    if p.one_in(3):
        return p.step(f"ops.dequantize({{0}}, {{1}}, {block}, {dtype})", codes, scale)
    for axis, step in enumerate(block):
        if step not in (1, None):
            spread = f"{{0}}.repeat_interleave({step}, {axis}).narrow({axis}, 0, {{1}}.shape[{axis}])"
            scale = p.step(spread, scale, codes)
    operator = p.pick("*", "*", "/")
    return p.step(f"{{0}}.to({dtype}) {operator} {{1}}.to({dtype}){p.pick('', '', ' * 0.5')}", codes, scale)


def dequantized(p, x):
    """What `fold-scales` looks for, with views and copies on the way."""
    dtype = p.pick(F32, F32, BF16)
    a = _dequantize(p, _codes(p, _matrix(p, x)), p.pick(*RECIPES), dtype)
    for _ in range(p.pick(0, 0, 1, 2, 3)):
        a = move(p, a)
    a = p.step(f"torch.cat([{{0}}, {{0}} * 2], {p.axis(a)})", a) if p.one_in(8) else a
    codes = _weight(p, _matrix(p, a), p[a].shape[:-2] if p.one_in(2) else (), p.pick(*CODES), "small")
    b = _dequantize(p, codes, p.pick(*RECIPES)[::-1], dtype)
    if p[a].dim() == p[b].dim() == 2 and p.one_in(5):  # as weight-only experts are multiplied
        groups = p.pick(2, 1, 3)
        stack = _dequantize(p, _weight(p, a, (groups,), p.pick(*CODES), "small"), p.pick(*RECIPES)[::-1], dtype)
        code, ends = "library.matmul({0}, {1}, None, None, [], [], {2}, False)", p.input([groups], torch.int32, "ends")
        slack = _slack(_TENSOR_CORE_BITS, lambda a, b, _: (a, b), _grouped)
        return p.step(code, a, stack, ends, ideal=_grouped, slack=slack)
    if p.one_in(6):
        return p.step("{0}.mT @ {0}", a, slack=_slack(_TENSOR_CORE_BITS, lambda a: (a.mT, a)))
    return p.step("{0} @ {1}", a, b, slack=_slack(_TENSOR_CORE_BITS))


def gated(p, x):
    """Two weights on one input."""
    a = _codes(p, _matrix(p, x))
    first = _weight(p, a, (), p[a].dtype, "small")
    second = p.input(p[first].shape, p[a].dtype, "small")
    gate, up = (p.step("{0}.float() @ {1}.float()", a, w, slack=_slack(_TENSOR_CORE_BITS)) for w in (first, second))
    return p.step("{0}.relu() * {1}", gate, up, keeps_zero_signs=False)

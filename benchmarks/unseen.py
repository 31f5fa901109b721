"""Workloads that fp8ir is not tuned on: other models' sizes, ragged sizes, other spellings, 3-D inputs.

Each should come within 15% of its tuned neighbour's share of the floor. Once one has guided a change, draw another.
"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.workloads import BF16, E4M3, Workload, quantize, randn, weight

E5M2 = torch.float8_e5m2


def quantize_by_multiplier(x, dims=-1, to=E4M3):
    """Multiplies by largest / amax, where the tuned workloads divide by its inverse."""
    largest = torch.finfo(to).max
    multiplier = largest / x.abs().amax(dims, keepdim=True).float().clamp_min(1e-6)
    return torch.clamp(x.float() * multiplier, -largest, largest).to(to), multiplier.reciprocal()


def quantize_to_power_of_two(x, dims=-1, to=E4M3):
    amax = x.float().abs().amax(dims, keepdim=True).clamp(min=1e-4)
    scale = torch.exp2(torch.ceil(torch.log2(amax / torch.finfo(to).max)))
    return (x.float() * scale.reciprocal()).to(to), scale


def in_groups(quantizer, x):
    q, scale = quantizer(x.reshape(-1, x.shape[-1] // 128, 128))
    return q.view(-1, x.shape[-1]), scale[..., 0]


def llama_norm(x, gamma):
    wide = x.to(torch.float32)
    return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def gemma_norm(x, gamma):
    wide = x.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6) * (1.0 + gamma.float())).type_as(x)


def project(x, w, w_scale, bias=None):
    q, scale = quantize_by_multiplier(x.reshape(-1, x.shape[-1]))
    return torch._scaled_mm(q, w.T, scale, w_scale.T, bias=bias, out_dtype=BF16).view(*x.shape[:-1], -1)


def sandwich_norm_quant(batch, tokens, n, device):
    """Gemma's: a norm on the branch, the residual, and the next layer's norm."""

    def fn(x, residual, after, before):
        total = residual + gemma_norm(x, after)
        return total, *quantize_by_multiplier(gemma_norm(total, before))

    activations = (randn(device, batch, tokens, n) for _ in range(2))
    return Workload(fn, (*activations, randn(device, n), randn(device, n)))


def reglu_quant(batch, tokens, n, device):
    def fn(gate, up):
        return quantize_to_power_of_two(F.relu(gate) * up)

    return Workload(fn, (randn(device, batch, tokens, n), randn(device, batch, tokens, n)))


def bare_mm(m, k, n, scales_along, device):
    def fn(a, a_scale, w, w_scale):
        return torch._scaled_mm(a, w.T, a_scale, w_scale, out_dtype=BF16)

    w, w_scale = quantize(randn(device, n, k) * k**-0.5, scales_along)
    return Workload(fn, (*quantize(randn(device, m, k), scales_along), w, w_scale.t()), 2 * m * k * n)


def separate_qkv(batch, d, heads, kv_heads, device):
    def fn(x, gamma, *layers):
        h = llama_norm(x, gamma)
        return tuple(project(h, *layers[at : at + 3]).unflatten(-1, (-1, 128)) for at in (0, 3, 6))

    widths = [128 * count for count in (heads, kv_heads, kv_heads)]
    layers = [tensor for n in widths for tensor in (*weight(device, n, d), randn(device, n))]
    return Workload(fn, (randn(device, batch, 1, d), randn(device, d), *layers), 2 * batch * d * sum(widths))


def separate_gated_mlp(norm, activation, batch, tokens, d, f, device):
    def fn(x, gamma, w_gate, s_gate, w_up, s_up, w_down, s_down):
        h = norm(x, gamma)
        return project(activation(project(h, w_gate, s_gate)) * project(h, w_up, s_up), w_down, s_down) + x

    weights = (*weight(device, f, d), *weight(device, f, d), *weight(device, d, f))
    return Workload(fn, (randn(device, batch, tokens, d), randn(device, d), *weights), 6 * batch * tokens * d * f)


def quick_gelu_mlp(batch, tokens, d, device):
    """CLIP's."""

    def fn(x, gamma, beta, w_in, s_in, b_in, w_out, s_out, b_out):
        h = project(F.layer_norm(x, (d,), gamma, beta), w_in, s_in, b_in)
        return x + project(h * torch.sigmoid(1.702 * h), w_out, s_out, b_out)

    first, second = (*weight(device, 4 * d, d), randn(device, 4 * d)), (*weight(device, d, 4 * d), randn(device, d))
    args = (randn(device, batch, tokens, d), randn(device, d), randn(device, d), *first, *second)
    return Workload(fn, args, 16 * batch * tokens * d * d)


def weight_grad(quantizer, dims, batch, tokens, k, n, device):
    def fn(grad, x):
        g, g_scale = quantizer(grad.flatten(0, 1), dims, E5M2)
        q, q_scale = quantizer(x.flatten(0, 1), dims)
        return torch._scaled_mm(g.t().contiguous(), q.t().contiguous().t(), g_scale.t(), q_scale, out_dtype=BF16)

    return Workload(fn, (randn(device, batch, tokens, n), randn(device, batch, tokens, k)), 2 * batch * tokens * k * n)


def block_norm_linear(quantizer, batch, tokens, k, n, device):
    """Eager is right only where K is a multiple of 512, and the token count of 4."""

    def fn(x, gamma, w, w_scale):
        q, scale = in_groups(quantizer, llama_norm(x, gamma))
        return torch._scaled_mm(q, w.T, scale.T.contiguous().T, w_scale.T, out_dtype=BF16).view(batch, tokens, n)

    weights = randn(device, n, k).to(E4M3), (torch.rand(n // 128, k // 128, device=device) + 0.5) * k**-0.5
    return Workload(fn, (randn(device, batch, tokens, k), randn(device, k), *weights), 2 * batch * tokens * k * n)


def routed_experts(m, count, k, n, device):
    """Some experts get three times the rows of others, and each row is weighted by its router's probability."""

    def fn(x, probability, w, w_scale, ends):
        q, scale = quantize_by_multiplier(x)
        return torch._scaled_grouped_mm(q, w.mT, scale.view(-1), w_scale, offs=ends, out_dtype=BF16) * probability

    chosen = torch.multinomial(torch.linspace(1, 3, count), m, replacement=True)
    ends = torch.bincount(chosen, minlength=count).cumsum(0).to(device, torch.int32)
    w, w_scale = quantize(randn(device, count, n, k) * k**-0.5)
    args = (randn(device, m, k), randn(device, m, 1).sigmoid(), w, w_scale.squeeze(-1), ends)
    return Workload(fn, args, 2 * m * k * n)


_CASES = {  # each builder, and its nearest tuned neighbour
    "rows/sandwich_norm_quant_3x7x3584": (partial(sandwich_norm_quant, 3, 7, 3584), "rows/add_norm_quant_16x4096"),
    "rows/reglu_quant_2x1777x11008": (partial(reglu_quant, 2, 1777, 11008), "rows/swiglu_group_quant_4096x14336"),
    "gemm/53x192x112_tensor": (partial(bare_mm, 53, 192, 112, None), "gemm/32x128x64"),
    "gemm/7001x3584x10752": (partial(bare_mm, 7001, 3584, 10752, -1), "gemm/8192x2048x8192"),
    "gemm/3907x4608x11264_tensor": (partial(bare_mm, 3907, 4608, 11264, None), "gemm/8192x2048x8192"),
    "decode/separate_qkv_2x1x8192x10240": (partial(separate_qkv, 2, 8192, 64, 8), "decode/qkv_1x4096x6144"),
    "decode/separate_geglu_13x1x2560x10240": (
        partial(separate_gated_mlp, gemma_norm, F.gelu, 13, 1, 2560, 10240),
        "decode/swiglu_16x2048x8192",
    ),
    "prefill/separate_swiglu_2x1033x5120x13824": (
        partial(separate_gated_mlp, llama_norm, F.silu, 2, 1033, 5120, 13824),
        "prefill/swiglu_1024x4096x14336",
    ),
    "prefill/quick_gelu_2x257x1024": (partial(quick_gelu_mlp, 2, 257, 1024), "prefill/gelu_512x768"),
    "train/tensor_weight_grad_3x2192x2560x6912": (
        partial(weight_grad, quantize_by_multiplier, (0, 1), 3, 2192, 2560, 6912),
        "train/weight_grad_8192x2048x4096",
    ),
    "train/column_weight_grad_7x688x3584x2816": (
        partial(weight_grad, quantize_to_power_of_two, 0, 7, 688, 3584, 2816),
        "train/weight_grad_8192x2048x4096",
    ),
    "block/power_of_two_12x1x6144x5120": (
        partial(block_norm_linear, quantize_to_power_of_two, 12, 1, 6144, 5120),
        "block/linear_16x7168x4096",
    ),
    "block/norm_linear_4x913x5120x7168": (
        partial(block_norm_linear, quantize_by_multiplier, 4, 913, 5120, 7168),
        "block/linear_4096x7168x4096",
    ),
    "moe/routed_371x56x3072x1280": (partial(routed_experts, 371, 56, 3072, 1280), "moe/experts_256x64x2048x1536"),
    "moe/routed_11873x40x2560x1792": (partial(routed_experts, 11873, 40, 2560, 1792), "moe/experts_16384x64x2048x1536"),
}
WORKLOADS = {name: build for name, (build, _) in _CASES.items()}
NEIGHBOURS = {name: neighbour for name, (_, neighbour) in _CASES.items()}

"""The forward and backward graphs that AOTAutograd derives."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fp8ir
from fp8ir.ir import Param, storage
from tests.dynamo.harness import fp8_matmuls, in_pytorch


def gradients(fn, *inputs):
    torch.manual_seed(1)
    return torch.autograd.grad(fn(*inputs).square().sum(), inputs)


def block(x, weight):
    gate, up = (F.layer_norm(x, x.shape[-1:]).flatten(0, 1) @ weight).chunk(2, -1)
    return (F.silu(gate) * F.gelu(up))[:, 1:].softmax(-1) / x.shape[1]


def test_both_graphs_serve_every_size_and_leave_nothing_to_pytorch(backend):
    fast, weight = torch.compile(block, backend=backend, dynamic=True), nn.Parameter(torch.randn(16, 24))
    for shape in (2, 3), (4, 5), (3, 7):
        x = torch.randn(*shape, 16, requires_grad=True)
        assert_close(gradients(fast, x, weight), gradients(block, x, weight))
    assert len(backend.traces) == 2 and not in_pytorch(backend)


def test_checkpointing_draws_the_same_random_numbers_again(backend):
    def fn(x):
        return checkpoint(lambda x: F.dropout(x.sin()).exp(), x, use_reentrant=False)

    x = torch.randn(4, 8, requires_grad=True)
    assert_close(gradients(torch.compile(fn, backend=backend, fullgraph=True), x), gradients(fn, x))


def test_equal_pieces_are_compiled_once(backend):
    def fn(x):
        for _ in range(6):
            x = torch.fft.fft(x.tanh() * 2).abs()
        return x

    x = torch.randn(4, 8)
    assert_close(torch.compile(fn, backend=backend)(x), fn(x))
    assert len(backend.traces) == 1


def test_codes_are_saved_as_tensor_cores_read_them(backend):
    layer = nn.Sequential(nn.Linear(32, 64, bias=False))
    fp8ir.quantize_model(layer, "tensorwise", training=True, head=True, progress=False)
    torch.compile(layer, backend=backend)(torch.randn(48, 32, requires_grad=True)).sum().backward()
    backward = backend.plans[-1]
    saved = [storage(matmul.b)[0] for matmul in fp8_matmuls(backward)]
    assert [(type(x), x.type.strides[0]) for x in saved] == [(Param, 1)] * 2

"""Under `frozen=True`, work on weights alone is done once for each set of weights."""

import gc
import weakref

import pytest
import torch

import fp8ir
from fp8ir import ops
from fp8ir.executable import kept

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def made(monkeypatch):
    """A weak reference to the first tensor of each set that is derived and kept."""
    keep, made = kept.Kept._keep, []

    def spy(*args):
        entry = keep(*args)
        made.append(weakref.ref(entry.tensors[0]))
        return entry

    monkeypatch.setattr(kept.Kept, "_keep", spy)
    return made


def codes(device, *shape):
    return torch.randint(-3, 4, shape, device=device).to(E4M3)


def linear(x, w):
    return ops.scaled_matmul(x, w, 1.0, 1.0, out_dtype=torch.float32)


def is_right(fast, x, w):
    return torch.equal(fast(x, w), x.float() @ w.float())


def test_a_weight_is_copied_once_and_its_copy_freed(made, device):
    fast = fp8ir.compile(linear, strict=True, frozen=True)
    first, second = codes(device, 64, 32), codes(device, 64, 32)
    assert all(is_right(fast, codes(device, rows, 64), w[:]) for rows in (4, 40) for w in (first, second))
    assert len(made) == 2
    graph = fast.plan(codes(device, 4, 64), first).graph
    assert not graph.users[graph.params[1]] and graph.params[2].type.order == (0, 1)
    del first
    gc.collect()
    assert [copy() is None for copy in made] == [True, False]
    second.copy_(codes(device, 64, 32))
    assert is_right(fast, codes(device, 4, 64), second)


def test_a_modules_weight_is_quantized_once(made):
    class Linear(torch.nn.Linear):
        def forward(self, x):
            w, scale = ops.quantize(self.weight)
            return ops.scaled_matmul(x, w.t(), 1.0, scale.t(), out_dtype=torch.float32), self.bias * 2

    layer, x = Linear(64, 32).requires_grad_(False), codes("cpu", 4, 64)
    fast = fp8ir.compile(layer, strict=True, frozen=True)
    for count in 1, 2:
        with torch.inference_mode():
            fast(x)[1].zero_()
        torch.testing.assert_close(fast(x), layer(x))
        assert len(made) == count
        layer.weight.data = torch.randn(32, 64)
    assert "reduce" not in str(fast.plan(x).graph)


def test_activations_and_what_would_grow_are_not_kept(made):
    w, gamma = codes("cpu", 64, 32), torch.randn(32)
    x, y = torch.randn(4, 64), torch.randn(64, 32)
    for fn in (
        lambda x, y: x @ (w.float() * gamma),
        lambda x, y: linear(ops.cast(x, E4M3), ops.cast(y, E4M3)),
        lambda x, y: x[:, :32] + gamma * x.shape[0],
    ):
        fp8ir.compile(fn, strict=True, frozen=True)(x, y)
    assert not made


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_capture_and_other_streams(warm, made):
    fast, x, w = fp8ir.compile(linear, strict=True, frozen=True), codes("cuda", 4, 64), codes("cuda", 64, 32)
    fast(x, w if warm else w.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fast(x, w)
    assert len(made) == 1
    with torch.cuda.stream(torch.cuda.Stream()):
        assert is_right(fast, x, w)
    x.copy_(codes("cuda", 4, 64))
    graph.replay()
    assert torch.equal(y, x.float() @ w.float())


def test_a_weight_whose_size_follows_from_the_token_count():
    graph = fp8ir.parse("""func @f(%x: f32[m], %a: e4m3[4,2*m], %w: e4m3[2*m,16]) {
        %y = matmul %a, %w
        return %x, %y
    }""")
    a, w = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((4, 16), (16, 16)))
    assert fp8ir.compile(graph, "emulator", frozen=True)(torch.ones(8), a, w)[1].unique().tolist() == [16]

import random

import pytest
import torch

import fp8ir
from fp8ir.backends import cuda
from fp8ir.ir import Cast, Concat, DType, Graph, Opaque, Param, Slice, Target, TensorType, apply
from fp8ir.ir.verify import verify
from fp8ir.passes import run_passes
from fp8ir.passes.canonicalize import canonicalize
from fp8ir.passes.concats import MOST_PARTS
from tests.filecheck.meaning import assert_same_meaning


def parts_of_concats(graph):
    return [len(node.parts) for node in canonicalize(graph, Target(())).nodes if isinstance(node, Concat)]


@pytest.mark.parametrize("order", [range(64), range(63, -1, -1), random.Random(0).sample(range(64), 64)])
def test_writes_that_fill_a_buffer_are_one_concat(order):
    def fill(x):
        out = x.new_empty(128, 4)
        for index in order:
            out[2 * index : 2 * index + 2] = x * index
        return out

    assert parts_of_concats(fp8ir.trace(fill, torch.ones(2, 4), dynamic=False)) == [64]


def test_repeated_doubling_stays_small():
    x = doubled = Param("x", TensorType.dense(DType.f32, [1]))
    for _ in range(40):
        doubled = Concat((doubled, doubled), 0)
    assert sum(parts_of_concats(Graph("f", (x,), (doubled,)))) <= 3 * 40


@pytest.mark.parametrize("seed", range(40))
def test_random_slices_and_concats_keep_their_meaning(seed):
    rng, axis = random.Random(seed), seed % 2
    params = tuple(Param(name, TensorType.dense(DType.f32, [3, 3])) for name in "xyz")
    values = list(params)
    for _ in range(16):
        x = rng.choice(values[-4:])
        start = rng.randint(0, x.shape[axis] // 2)
        joined = Concat((x, *rng.sample(values, rng.randint(1, 2))), axis)
        part = Slice(x, axis, start, rng.randint(0, x.shape[axis] - start))
        values.append(rng.choice([joined, joined, part, part, apply("neg", x)]))
    before = Graph("f", params, (Cast(values[-1], DType.bf16), *rng.sample(values[3:], 2)))
    after = canonicalize(before, Target(()))
    verify(after)
    assert_same_meaning(before, after)


def test_pytorch_joins_more_parts_than_a_kernel_takes():
    params = tuple(Param(f"x{i}", TensorType.dense(DType.e4m3, [1 + i % 2, 4])) for i in range(MOST_PARTS + 1))
    before = Graph("f", params, (Cast(Concat(params, 0), DType.bf16),))
    after = run_passes(before, cuda.target(None))
    assert [node.target for node in after.nodes if isinstance(node, Opaque)] == ["aten.cat.default"]
    assert_same_meaning(before, after)

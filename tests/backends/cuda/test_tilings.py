"""Each shape of the large matmul's tiles, whether or not the cost model would choose it.

With tiles of 256 columns, these sizes end in a short wave, which is cut in halves, and in a column of half tiles.
Their last row of tiles has no second for a cluster to pair it with.
"""

from functools import partial

import pytest
import torch

from fp8ir.backends.cuda.lowering import tiling
from fp8ir.ir import ALL, Broadcast, Matmul, apply, transposed
from tests.backends.cuda.blocks import BF16, exact, ints, powers_of_two
from tests.backends.cuda.ragged import built, gated, matmul, operands, residual

pytestmark = pytest.mark.gpu
M, K, N = 2100, 272, 1864


def block_scaled():
    def build(a, w, sa, sb):
        return Matmul(a, transposed(w), sa, sb, (1, 128), (128, 128))

    return built(build, ints(M, K), ints(N, K), powers_of_two(M, 3), powers_of_two(3, 15))


def batched():
    def build(a, w, x):
        return apply("add", Matmul(a, transposed(w)), x)

    return built(build, ints(6, 300, K), ints(6, N, K), ints(6, 300, N, dtype=BF16))


def groups_of_rows(m, sizes):
    def build(a, w, sa, sb, ends):
        return Matmul(a, transposed(w), sa, sb, (1, ALL), (1, ALL, 1), ends=ends)

    count, ends = len(sizes), torch.tensor(sizes).cumsum(0).int()
    return built(build, ints(m, K), ints(count, N, K), powers_of_two(m, 1), powers_of_two(count, 1, N), ends)


def groups_along_k():
    def build(a, w, ends):
        return Matmul(Broadcast(a, (3, 870, K)), Broadcast(transposed(w), (3, K, N)), ends=ends)

    return built(build, ints(870, K), ints(N, K), torch.tensor([5, 140, 270]).int())


PROGRAMS = {
    "residual": lambda: (residual, *operands(M, K, N), ints(M, N, dtype=BF16)),
    "whole columns of tiles": lambda: (residual, *operands(M, K, 2048), ints(M, 2048, dtype=BF16)),
    "an odd number of columns of tiles": lambda: (matmul, *operands(M + 256, K, 1700)),
    "gated": lambda: (gated, *operands(M, K, 2 * 600), ints(M, 600, dtype=BF16)),
    "fast": lambda: (partial(matmul, use_fast_accum=True), *operands(M, K, N)),
    "unboxed": lambda: (partial(matmul, out=torch.float32), *operands(M, K, N + 1)),
    "block scales": block_scaled,
    "batched": batched,
    "groups of rows": partial(groups_of_rows, M, [300, 0, 500, 1100]),
    "groups that end just past a tile": partial(groups_of_rows, 1100, [128 + 32, 128 + 33, 256 + 1, 256 + 32, 64 + 32]),
    "short groups": partial(groups_of_rows, 500, [1, 0, 31, 32, 33, 290, 16, 17, *[0, 1, 2, 5] * 8]),
    "groups along K": groups_along_k,
}


@pytest.fixture
def force(monkeypatch):
    def set_choices(height, width, cluster):
        for name, value in ("HEIGHTS", height), ("WIDTHS", width), ("CLUSTERS", cluster):
            monkeypatch.setattr(tiling, name, (value,))

    return set_choices


@pytest.mark.parametrize("tile", [(64, 128, 1), (128, 256, 1), (128, 256, 2)], ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_matmul(name, tile, force):
    force(*tile)
    assert len(exact(*PROGRAMS[name]())) == 1


@pytest.mark.parametrize(
    ("height", "width"),
    [(height, width) for height in tiling.HEIGHTS for width in tiling.WIDTHS if height == 128 or width <= 128],
)
def test_every_tile(height, width, force):
    force(height, width, 2 if width > 128 else 1)
    exact(*PROGRAMS["residual"]())

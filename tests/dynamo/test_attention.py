"""Attention is respelled only where the sums stay the same."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from fp8ir.ir import Opaque
from tests.dynamo.harness import cases

BATCH, GROUPS, REPEATS, KEYS, WIDTH = 2, 2, 3, 8, 16


def repeated(x):
    return x[:, :, None].expand(-1, -1, REPEATS, -1, -1).reshape(BATCH, GROUPS * REPEATS, KEYS, WIDTH)


def tiled(x):
    return x[:, None].expand(-1, REPEATS, -1, -1, -1).reshape(BATCH, GROUPS * REPEATS, KEYS, WIDTH)


def operands(device, tokens, dtype=torch.float32):
    shapes = (GROUPS * REPEATS, tokens), (GROUPS, KEYS), (GROUPS, KEYS)
    return [torch.randn(BATCH, *shape, WIDTH, device=device, dtype=dtype) for shape in shapes]


def attention_of(backend):
    [node] = [x for x in backend.plans[0].graph.nodes if isinstance(x, Opaque) and "attention" in x.target]
    return node


@pytest.mark.parametrize(
    ("spread", "mask_heads", "fused", "key_heads"),
    [(repeated, 1, True, GROUPS), (repeated, 1, False, GROUPS), (repeated, 6, False, 6), (tiled, 1, True, 6)],
)
def test_one_token_reads_each_group_of_keys_once(backend, device, spread, mask_heads, fused, key_heads):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, spread(k), spread(v), mask, scale=0.3)

    mask = torch.rand(BATCH, mask_heads, 1, KEYS, device=device) < 0.6
    mask[0] = False
    inputs = *operands(device, 1), mask
    with contextlib.nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
        assert_close(torch.compile(fn, backend=backend)(*inputs), fn(*inputs))
    assert attention_of(backend).inputs[1].shape[1] == key_heads


def test_keys_that_change_after_their_copy_are_not_read_again(backend):
    def fn(q, k, v):
        keys, values = repeated(k), repeated(v)
        k.zero_()
        return F.scaled_dot_product_attention(q, keys, values)

    q, k, v = operands("cpu", 1)
    assert_close(torch.compile(fn, backend=backend)(q, k.clone(), v), fn(q, k, v))


def written(row, column):
    mask = row >= column
    mask[0, 5] = True
    return mask


def written_through_data(row, column):
    mask = row >= column
    mask.data[0, 5] = True
    return mask


MASKS = {
    "causal": (lambda row, column: row >= column, False),
    "additive": (lambda row, column: torch.where(row >= column, 0.0, -torch.inf).bfloat16(), False),
    "everything": (lambda row, column: row + column >= 0, False),
    "window": (lambda row, column: (row >= column) & (row < column + 4), True),
    "bias": (lambda row, column: torch.where(row >= column, 0.0, -2.0).bfloat16(), True),
    "random": (lambda row, column: (row >= column) | (torch.rand(KEYS, device=row.device) < 1e-9), True),
    "written": (written, True),
    "written through data": (written_through_data, True),
}


@pytest.mark.parametrize(("name", "device"), cases(MASKS, on_gpu=["causal", "window"]))
def test_a_constant_mask_that_a_flag_can_say_is_dropped(backend, device, name):
    make, is_kept = MASKS[name]

    def fn(q, k, v):
        positions = torch.arange(KEYS, device=device)
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), make(positions[:, None], positions))

    inputs = operands(device, KEYS, torch.bfloat16)
    assert_close(torch.compile(fn, backend=backend)(*inputs), fn(*inputs), atol=2**-6, rtol=2**-6)
    assert len(attention_of(backend).inputs) == 3 + is_kept
    assert is_kept or attention_of(backend).inputs[1].shape[1] == GROUPS


@pytest.mark.parametrize("tokens", [1, KEYS])
def test_a_row_that_sees_nothing_stays_finite_in_16_bits(backend, device, tokens):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    mask = torch.ones(BATCH, 1, tokens, KEYS, dtype=torch.bool, device=device)
    mask[0, :, 0] = False
    inputs = *operands(device, tokens, torch.bfloat16), mask
    assert_close(torch.compile(fn, backend=backend)(*inputs), fn(*inputs), atol=2**-6, rtol=2**-6)

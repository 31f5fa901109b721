"""Shapes that no tile divides, and the very small and very large."""

import torch

from tests.backends.cuda.blocks import BF16, E4M3, F32, ints, powers_of_two, quantize
from tests.cases.harness import (
    activations,
    close,
    codes,
    dequantized_mm,
    exact,
    linear,
    over_elements,
    scaled_mm,
    scales,
)


def positive(*shape):
    return (torch.rand(shape) + 0.5).to(E4M3)


@close
def test_partial_last_blocks_keep_their_scales():
    def fn(a, w, scale_a, scale_w):
        scale_a, scale_w = over_elements(scale_a, (1, 128), a.shape), over_elements(scale_w, (128, 128), w.shape)
        return dequantized_mm(a, w, scale_a, scale_w.t()).to(BF16)

    return fn, codes(16, 320), codes(200, 320), scales(16, 3), scales(2, 3)


@close
def test_no_size_is_a_multiple_of_16():
    return linear, activations(7, 1368), codes(37, 1368), scales(1, 37)


@close
def test_one_token_whose_row_scale_looks_like_a_tensor_scale():
    return linear, activations(1, 256), codes(48, 256), scales(1, 48)


@exact
def test_one_column_and_one_product():
    return dequantized_mm, ints(5, 1), ints(1, 1), powers_of_two(5, 1), powers_of_two(1, 1)


@close
def test_one_row_more_than_whole_tiles():
    return (
        lambda *args: scaled_mm(*args, use_fast_accum=True),
        codes(257, 64),
        codes(48, 64),
        scales(257, 1),
        scales(1, 48),
    )


@exact
def test_no_tokens():
    def fn(x, w, scale_w):
        q, scale = quantize(x)
        return dequantized_mm(q, w, scale, scale_w).to(BF16)

    return fn, activations(0, 64), codes(32, 64), scales(1, 32)


@exact
def test_a_sum_of_no_products():
    return dequantized_mm, codes(4, 0), codes(8, 0), scales(4, 1), scales(1, 8)


@close
def test_more_rows_than_a_grids_second_axis_holds():
    return quantize, activations(65537, 16)


@close
def test_rows_of_7_and_of_200000():
    return lambda x, y: (quantize(x), quantize(y)), activations(300, 7), activations(2, 200_000)


@close
def test_a_long_sum_of_one_sign_keeps_its_small_terms():
    return lambda a, w, s: scaled_mm(a, w, s, s, F32), positive(16, 32768), positive(16, 32768), torch.tensor(0.5)


@close
def test_a_long_sum_with_many_rows():
    return lambda a, w, s: scaled_mm(a, w, s, s, F32), positive(272, 2048), positive(16, 2048), torch.tensor(0.5)


@exact
def test_a_product_of_some_of_the_tokens_with_themselves():
    """Its columns are a quotient of the token count, by which the algebra of sizes cannot always divide."""

    def fn(x, scale):
        odd, last = (part.float() * scale for part in (x[:, ::2], x.chunk(2, 1)[-1]))
        y = odd @ odd.mT
        return y[..., :-1] * y[..., 1:], (last @ last.mT).flatten()

    return fn, ints(3, 301, 32), powers_of_two(1)

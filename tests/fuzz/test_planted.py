"""The random programs find a fault in each layer when one is put there."""

import random
from importlib import import_module

import numpy as np
import pytest

from fp8ir.backends.numpy import ops as interpreter
from fp8ir.frontend import memory
from fp8ir.ir import Reduction, Slice, printer
from tests.fuzz import products, steps
from tests.fuzz.generator import generate
from tests.fuzz.properties import check

canonicalize, folding = (import_module(f"fp8ir.passes.{name}") for name in ("canonicalize", "fold_scales"))


def rounding_is_dropped(patch):
    patch.setattr(canonicalize, "_is_exact", lambda node: node.x.dtype.is_float and node.dtype.is_float)


def max_loses_nan(patch):
    patch.setitem(interpreter._REDUCERS, Reduction.MAX, np.fmax)


def slices_lose_their_step(patch):
    def rule(node):
        return node.replace(step=1) if isinstance(node, Slice) and node.step > 1 else None

    patch.setattr(canonicalize, "RULES", (*canonicalize.RULES, rule))


def folding_multiplies_by_a_divisor(patch):
    rescaled = folding._Folder._rescaled
    patch.setattr(folding._Folder, "_rescaled", lambda self, source, _, factor: rescaled(self, source, "mul", factor))


def a_write_through_a_view_is_lost(patch):
    patch.setattr(memory, "_scatter", lambda view, part: view.x)


def text_forgets_saturation(patch):
    attributes = printer._attributes
    patch.setattr(printer, "_attributes", lambda node: (text for text in attributes(node) if "overflow" not in text))


KINDS_NEAR = {
    rounding_is_dropped: [steps.cast],
    max_loses_nan: [steps.against_own_extreme],
    slices_lose_their_step: [steps.move],
    folding_multiplies_by_a_divisor: [products.dequantized],
    a_write_through_a_view_is_lost: [steps.write],
    text_forgets_saturation: [steps.cast],
}
"""These kinds of step make the search short."""


def passes(program):
    try:
        check(program, ["numpy"])
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("plant", KINDS_NEAR)
def test_a_planted_fault_is_found(plant):
    programs = (generate(random.Random(seed), most_steps=3, kinds=KINDS_NEAR[plant]) for seed in range(300))
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        finder = next(program for program in programs if not passes(program))
    assert passes(finder)

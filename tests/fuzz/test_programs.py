"""Random programs, the same at every run. `python -m tests.fuzz` runs many more."""

import random

import pytest
from hypothesis import HealthCheck, given, settings

from tests.backends.harness import MLIR
from tests.fuzz.generator import generate, programs
from tests.fuzz.properties import check

pytestmark = pytest.mark.filterwarnings("ignore:var.*degrees of freedom")


def seeded(count):
    return settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@seeded(60)
@given(programs(most_steps=1))
def test_one_step(program):
    check(program, ["numpy", "torch"])


@seeded(30)
@given(programs())
def test_several_steps(program):
    check(program, ["torch", "numpy", "emulator"])


@pytest.mark.parametrize("backend", [MLIR])
@seeded(10)
@given(programs())
def test_through_llvm(backend, program):
    check(program, [backend])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_on_the_gpu(seed):
    """Without shrinking, as each program builds kernels."""
    check(generate(random.Random(seed), "cuda", most_steps=5, most_elements=40_000), ["cuda", "torch"], "cuda")

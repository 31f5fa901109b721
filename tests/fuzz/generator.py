"""Random programs, from any source of randomness: hypothesis's, which shrinks a failure, or a seed."""

from contextlib import suppress

from hypothesis import strategies

from tests.fuzz import products, steps
from tests.fuzz.builder import Builder
from tests.fuzz.inputs import Input
from tests.fuzz.program import Program, Undecided

_WEIGHTS = {
    steps.arithmetic: 5, steps.table_function: 5, steps.pointwise: 3, steps.activation: 1, steps.cast: 4,
    steps.cast_to_integer: 1, steps.bitcast: 1, steps.extreme: 2, steps.total: 2, steps.normalize: 2,
    steps.against_own_extreme: 2, steps.quantize: 3, steps.move: 9, steps.halves: 1, steps.join: 2, steps.index: 1,
    steps.write: 2, steps.fallback: 1, products.plain: 3, products.scaled: 4, products.dequantized: 3,
    products.gated: 1, steps.quantize_group: 1, steps.sibling: 1,
}  # fmt: skip
KINDS = [kind for kind, weight in _WEIGHTS.items() for _ in range(weight)]


def generate(rng, device="cpu", most_steps=6, most_elements=4096, kinds=KINDS):
    p = Builder(rng, device, most_elements)
    readable = [p.input(p.shape(p.pick(2, 2, 2, 2, 2, 3, 3, 1, 4, 0)))]
    results, wanted = [], rng.randint(1, most_steps)
    for _ in range(4 * wanted):
        known = len(p.lines)
        try:
            value = p.pick(*kinds)(p, p.pick(*readable) if p.one_in(4) else readable[-1])
        except Undecided:
            p.lines = dict(list(p.lines.items())[:known])
            continue
        results.append(value)
        if not p.is_exact(value):
            with suppress(Undecided):
                value = steps.settle(p, value)
        if p.is_exact(value):
            readable.append(value)
        if len(results) == wanted:
            break
    read = {name for line in p.lines.values() if not isinstance(line, Input) for name in line.operands}
    kept = [name for name in p.lines if name in results[-1:] or name not in read or p.one_in(10)]
    return Program(p.lines, tuple(kept), {"dynamic": p.pick(None, None, False), "frozen": p.one_in(4)})


def programs(**options):
    return strategies.randoms(use_true_random=False).map(lambda rng: generate(rng, **options))

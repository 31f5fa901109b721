"""The large matmul's tiles, from a model of what the busiest SM does. Its constants are fitted on an H100."""

from dataclasses import replace

from fp8ir.backends.cuda.config import SHARED_LIMIT, GemmConfig
from fp8ir.backends.cuda.lowering.boxes import Boxed
from fp8ir.backends.cuda.lowering.problem import Problem
from fp8ir.ir import Accumulate, Size
from fp8ir.ir.size import ceil_div, maximum, minimum
from fp8ir.ir.target import K_STEP, MANY, RANGE_ENDS

WIDTHS = (32, 64, 96, 128, 160, 192, 256)
WIDEST_PARTIAL = 160
"""Columns of partial sums that fit in the registers beside as many promoted ones."""
LEAST_STAGES = 3
MOST_TILINGS, TOLERATED, SAMPLES = 3, 1.08, 24

# In cycles of one SM.
STEP_CYCLES, CYCLES_A_COLUMN, TILE_CYCLES, EPILOGUE_CYCLES_A_COLUMN, CLUSTER_CYCLES = 60, 4, 700, 5, 4000
SM_BYTES_A_CYCLE, L2_BYTES_A_CYCLE = 46, 4700


def tilings(problem: Problem, boxed: Boxed) -> list[GemmConfig]:
    """The few that between them are near the best at every row count of the plan, the best overall first.

    One would not do: a row count just past a whole wave of its tiles would take a second wave.
    """
    most = problem.region.rough(problem.m)
    span = 1 if isinstance(problem.m, int) else MANY // RANGE_ENDS[-1] if most >= MANY else 4
    counts = {max(round(most / span ** (sample / SAMPLES)), 1) for sample in range(SAMPLES)}
    counts |= {most * span} if most >= MANY else set()  # the last range has no end
    fitting = (c for c in _candidates(problem, boxed) if replace(c, stages=LEAST_STAGES).shared_bytes <= SHARED_LIMIT)
    costs = {config: [problem.region.rough(cycles(problem, config, m)) for m in counts] for config in fitting}
    best = [min(column) for column in zip(*costs.values(), strict=True)]

    def slowdowns(chosen: list[GemmConfig]) -> list[float]:
        return [min(costs[config][i] for config in chosen) / least for i, least in enumerate(best)]

    chosen: list[GemmConfig] = []
    while not chosen or (len(chosen) < MOST_TILINGS and max(slowdowns(chosen)) > TOLERATED):
        chosen = min(([*chosen, config] for config in costs), key=lambda choice: sum(slowdowns(choice)))
    return chosen


def cycles(problem: Problem, config: GemmConfig, m: Size) -> Size:
    region = problem.region
    k, down = region.rough(problem.k), ceil_div(m, config.cluster_height) * problem.batches
    if config.groups_rows:  # a group's last tile is partial, and its idle warpgroups cost less
        down = maximum(down + problem.groups // 3, minimum(m, problem.groups))
    elif problem.groups:
        k = k // problem.groups + K_STEP
    tiles = down * -(-region.estimate(problem.n) // config.panel_width)
    waves = ceil_div(tiles, region.target.sm_count // config.cluster)
    from_l2 = tiles * (config.cluster_height + config.width) * K_STEP
    step = max(STEP_CYCLES + CYCLES_A_COLUMN * config.width, config.stage_bytes // SM_BYTES_A_CYCLE)
    # Even when L2 is not the bound, its traffic takes power from the tensor cores.
    a_step_of_all = maximum(waves * step, from_l2 // L2_BYTES_A_CYCLE) + from_l2 // (6 * L2_BYTES_A_CYCLE)
    finish = EPILOGUE_CYCLES_A_COLUMN * config.width + problem.epilogue_work * config.panel_width + TILE_CYCLES
    return a_step_of_all * -(-k // K_STEP) + waves * finish + CLUSTER_CYCLES * (config.cluster - 1)


def _candidates(problem: Problem, boxed: Boxed) -> list[GemmConfig]:
    matmul, panels = problem.matmul, len(problem.panels)
    found = []
    for width in WIDTHS:
        parts = 2 if width > WIDEST_PARTIAL or (matmul.k_blocks and panels == 2) else 1
        # A scale for each column needs registers of its own.
        if width % (32 * panels) == 0 and (width <= 128 or problem.scale_is_uniform(width // parts)):
            found += [
                GemmConfig(
                    formats=f"{matmul.a.dtype}.{matmul.b.dtype}",
                    panels=panels,
                    stages=0,
                    table_bytes=0,
                    k_group=problem.k_group,
                    width=width,
                    promoted=matmul.accumulate is Accumulate.PROMOTED,
                    cluster=cluster,
                    box_itemsize=boxed.itemsize,
                    boxed_results=len(boxed.results),
                    boxed_inputs=len(boxed.inputs),
                    parts=parts,
                    scaled=bool(matmul.k_blocks),
                    column_scales=0 if problem.scale_is_uniform(width // parts) else width // parts,
                    batched=problem.batched,
                    groups=problem.groups,
                    groups_rows=matmul.groups_rows,
                )
                for cluster in (1, 2)
            ]
    return found

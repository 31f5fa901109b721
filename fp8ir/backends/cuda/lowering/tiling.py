"""The large matmul's tiles, from a model of what the busiest SM does. Its constants are fitted on an H100."""

from dataclasses import replace
from itertools import product

from fp8ir.backends.cuda.config import SHARED_LIMIT, GemmConfig
from fp8ir.backends.cuda.lowering.boxes import Boxed
from fp8ir.backends.cuda.lowering.problem import Problem
from fp8ir.ir import Accumulate, Size
from fp8ir.ir.size import ceil_div, maximum, minimum
from fp8ir.ir.target import K_STEP, MANY, RANGE_ENDS

WIDTHS = (32, 64, 96, 128, 160, 192, 256)
HEIGHTS = (128, 64)
CLUSTERS = (1, 2)
WIDEST_PARTIAL = 160
"""Columns of partial sums that fit in the registers beside as many promoted ones."""
LEAST_STAGES = 3
FEW_A_GROUP = 16
"""Rows, on average, up to which groups stream their weights. With more, many read them twice."""
MOST_TILINGS, TOLERATED, SAMPLES = 3, 1.08, 24

# In cycles of one SM.
STEP_CYCLES = {128: (60, 16), 64: (110, 9)}
"""By height: for a step, and for each four of its columns. A lone warpgroup cannot hide its promotion."""
TILE_CYCLES, EPILOGUE_CYCLES_A_COLUMN, CLUSTER_CYCLES = 500, 5, 2500
SM_BYTES_A_CYCLE, L2_BYTES_A_CYCLE = 66, 5000
MEMORY_BYTES_A_CYCLE = (1750, 1700)
"""With narrow tiles, and with wide ones, whose ring is short."""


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
    k, high = region.rough(problem.k), ceil_div(m, config.height)
    if config.groups_rows:  # a group's last tile is partial, and its idle warpgroups cost less
        high = maximum(high + problem.groups // 3, minimum(m, problem.groups))
    elif problem.groups:
        k = k // problem.groups + K_STEP
    matrix = high * config.height, region.estimate(problem.n)
    (paired, odd, across), tiles = config.grid(*matrix), config.cover(*matrix) * problem.batches
    paired, odd = paired * problem.batches, odd * problem.batches
    clusters = region.target.sm_count // config.cluster
    waves = ceil_div(tiles, clusters)
    # A last wave of half tiles takes five eighths of the time.
    eighths = 8 * waves - 3 * (2 * waves - ceil_div(2 * tiles, clusters)) * config.halves
    # Blocks that ask for the same rows at the same time share a read, and with narrow tiles many do.
    left = config.height * min(config.width + 64, 256) // 256
    unshared = minimum(high, problem.groups) // 4 * config.groups_rows * (config.cluster - 1) + odd
    from_l2 = (high * problem.batches * left + (paired + unshared) * config.width) * across * K_STEP
    from_memory = minimum(m, problem.groups) * config.groups_rows * matrix[1] * K_STEP  # each group's own weights
    loading = maximum(from_l2 // L2_BYTES_A_CYCLE, from_memory // MEMORY_BYTES_A_CYCLE[config.width > 128])
    fixed, for_four = STEP_CYCLES[config.height]
    step = max(fixed + for_four * config.width // 4, config.stage_bytes // SM_BYTES_A_CYCLE)
    # Even when L2 is not the bound, its traffic takes power from the tensor cores.
    a_step_of_all = maximum(eighths * step // 8, loading) + from_l2 // (6 * L2_BYTES_A_CYCLE)
    finish = EPILOGUE_CYCLES_A_COLUMN * config.width + problem.epilogue_work * config.panel_width + TILE_CYCLES
    total: Size = a_step_of_all * ceil_div(k, K_STEP) + eighths * finish // 8
    return total + CLUSTER_CYCLES * (config.cluster - 1)


def _candidates(problem: Problem, boxed: Boxed) -> list[GemmConfig]:
    matmul, panels = problem.matmul, len(problem.panels)
    streams = matmul.groups_rows and problem.region.rough(problem.m) <= FEW_A_GROUP * problem.groups
    found = []
    for height, width, cluster in product(HEIGHTS, WIDTHS, CLUSTERS):
        parts = 2 if width > WIDEST_PARTIAL or (matmul.k_blocks and panels == 2) else 1
        uniform = problem.scale_is_uniform(width // parts)
        # A scale for each column needs registers of its own. Narrow tiles lose more by waiting than a cluster saves.
        if width % (32 * panels) == 0 and (cluster == 1 if width <= 128 else height == 128 and uniform):
            config = GemmConfig(
                formats=f"{matmul.a.dtype}.{matmul.b.dtype}",
                panels=panels,
                stages=0,
                table_bytes=0,
                k_group=problem.k_group,
                height=height,
                width=width,
                promoted=matmul.accumulate is Accumulate.PROMOTED,
                cluster=cluster,
                box_itemsize=boxed.itemsize,
                boxed_results=len(boxed.results),
                boxed_inputs=len(boxed.inputs),
                parts=parts,
                scaled=bool(matmul.k_blocks),
                column_scales=0 if uniform else width // parts,
                batched=problem.batched,
                groups=problem.groups,
                groups_rows=matmul.groups_rows,
                streams=streams,
            )
            found.append(config)
    return found

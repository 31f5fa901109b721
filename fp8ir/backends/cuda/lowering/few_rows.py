"""Matmuls of the same few rows, with their epilogues and perhaps a prologue, on the few-rows skeleton."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fp8ir.backends.cuda.config import LINE, SHARED_LIMIT, STAGED_RUN, FewRowsConfig, ThreadLayout
from fp8ir.backends.cuda.kernel import Kernel
from fp8ir.backends.cuda.lowering.epilogue import EPILOGUE_PARAMETERS, EpilogueEmitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, Frame, axis
from fp8ir.backends.cuda.lowering.patch import FIRST_OF_ROW, LANES, PatchEmitter
from fp8ir.backends.cuda.lowering.problem import SCALES_PARAMETERS, Problem, problems_of
from fp8ir.backends.cuda.lowering.region import KernelRegion, dispatch, power_of_two
from fp8ir.backends.cuda.lowering.weights import WEIGHTS_PARAMETERS, weight_lines
from fp8ir.ir import Matmul, Param, TensorType, storage
from fp8ir.ir.size import ceil_div, round_up, running_totals
from fp8ir.ir.target import K_STEP, most_rings

MOST_STAGES = 12
HALF_AN_SM = 113 * 1024
"""Shared memory that leaves room for a second block: the next wave's, or the next kernel's."""
PREFETCHED_STEPS = (2, 4)
"""For a block that has an SM to itself, and for one that shares it. More would delay the first loads."""
WIDTH = FewRowsConfig.panel_width

CALL = """few_rows(
    config, locate=locate, weights=weights, panels=(first_panel, second_panel),
    fill_rows=fill_rows, fill_columns=fill_columns, epilogue=epilogue,
)"""


def lower_few_rows(region: KernelRegion) -> Kernel:
    problems = problems_of(region)
    model, matmul = problems[0], problems[0].matmul
    traced = next(node for node in region.fusion.body.nodes if isinstance(node, Matmul))
    tokens = region.target.sizes.typical(traced.shape[0])
    padded, has_prologue = round_up(tokens, 8), not isinstance(storage(matmul.a)[0], Param)

    def by_group(name: str, parameters: str, bodies: Iterable[Sequence[str]]) -> str:
        return model.function(name, parameters, dispatch("group", list(enumerate(bodies))))

    epilogues: list[EpilogueEmitter] = []
    for problem in problems:
        frame = Frame(problem.rows([0], 1, 1), axis(COLUMN, problem.n, "column", [0], STAGED_RUN, WIDTH))
        epilogues.append(EpilogueEmitter(problem, frame, (padded, WIDTH), epilogues[-1].table_end if epilogues else 0))
        for node, name in problem.outputs:
            epilogues[-1].store(node, frame.position, name, frame.masks)
    table_bytes = epilogues[-1].table_end
    if has_prologue:
        fill_rows, table_bytes = _prologue(model, epilogues, tokens, padded)
    else:
        fillers = (epilogue.row_filler(padded).waiting_lines() for epilogue in epilogues)
        fill_rows = by_group("fill_rows", "row, column, entry, tables", fillers)
    column_fillers = (epilogue.column_filler(STAGED_RUN).waiting_lines() for epilogue in epilogues)
    starts = running_totals(ceil_div(problem.n, WIDTH) for problem in problems)
    config = _config(model, region.estimate(starts[-1]), padded, table_bytes, has_prologue=has_prologue)
    maps = [tensor_map for problem in problems for tensor_map in problem.panel_maps(WIDTH, streams=True)]
    located = [
        (at, [f"return {g}, (tile - ({at})) * {WIDTH}, {model.m}, {model.k}"]) for g, at in enumerate(starts[:-1])
    ]
    lines = [
        f"return {region.arguments[m.argument]} + {m.offset} + min(line, {m.rows - 1}) * ({m.pitch})" for m in maps
    ]
    functions = [
        region.function("locate", "tile", dispatch("tile", located)),
        region.function("weights", "panel, line", dispatch("panel", [(n, [line]) for n, line in enumerate(lines)])),
        *(
            by_group(name, SCALES_PARAMETERS, _scale_lines(problems, panel, padded))
            if matmul.is_fp8
            else by_group(name, WEIGHTS_PARAMETERS, (weight_lines(problem, panel) for problem in problems))
            for name, panel in (("first_panel", 0), ("second_panel", -1))
        ),
        fill_rows,
        by_group("fill_columns", "column, entry, tables", column_fillers),
        by_group("epilogue", EPILOGUE_PARAMETERS, (epilogue.lines for epilogue in epilogues)),
    ]
    features = {
        f"{len(problems)} matmuls": len(problems) > 1,
        f"K in {config.parts} parts": config.parts > 1,
        "block scales": matmul.k_blocks,
        "dequantizing": not matmul.is_fp8,
        "with prologue": has_prologue,
        "gated": config.panels > 1,
    }
    summary = ", ".join([f"few-rows gemm, up to {tokens} rows", *(name for name in features if features[name])])
    left = maps[0] if has_prologue else model.left_map(model.m)  # the first place is unused, but keeps the numbering
    return region.kernel(config, functions, CALL, starts[-1] * config.cluster, summary, config.cluster, [left, *maps])


def _scale_lines(problems: Sequence[Problem], panel: int, padded: int) -> Iterable[list[str]]:
    uniform = all(problem.scale_is_uniform(WIDTH) for problem in problems)
    for problem in problems:
        rows = problem.rows(range(0, padded, 8), 2, padded)
        columns = None if uniform else axis(COLUMN, problem.n, "column + own_column", (0, 8), 1, WIDTH)
        yield problem.scale_lines(panel, rows, columns, by_column_first=True)


def _config(problem: Problem, tiles: int, tokens: int, table_bytes: int, *, has_prologue: bool) -> FewRowsConfig:
    region, matmul, panels = problem.region, problem.matmul, len(problem.panels)
    steps = ceil_div(region.rough(problem.k), K_STEP)
    rings = math.gcd(matmul.split_k, most_rings(matmul, panels, tokens))
    config = FewRowsConfig(
        formats=f"{matmul.b.dtype}.{matmul.a.dtype}",
        panels=panels,
        stages=0,
        table_bytes=table_bytes,
        k_group=problem.k_group,
        tokens=tokens,
        cluster=matmul.split_k // rings,
        rings=rings,
        resident_steps=steps * has_prologue,
        blocks_per_sm=2 if tokens * matmul.a.dtype.itemsize <= 32 else 1,
        token_itemsize=matmul.a.dtype.itemsize,
    )
    share = ceil_div(steps, config.parts)
    # Blocks that start early go wherever there is room, and two on one SM halve each other's bandwidth, so a block
    # takes more than half of it. One with a prologue gains more from starting while the last kernel is still there,
    # unless it dequantizes, which needs an SM's arithmetic too.
    alone = tiles * config.cluster <= region.target.sm_count and not (has_prologue and matmul.is_fp8)
    shares_sm = not alone and config.blocks_per_sm > 1
    room = (HALF_AN_SM if shares_sm else SHARED_LIMIT) - config.shared_bytes
    ring_stages = min(max(room // (rings * config.stage_bytes), 2), share, MOST_STAGES // rings)
    weights = {region.body.params[each.argument] for other in problems_of(region) for each in other.panel_maps(WIDTH)}
    settled = weights <= region.settled
    early, prefetched = ring_stages * settled, PREFETCHED_STEPS[shares_sm]
    config = replace(config, stages=ring_stages * rings, early_steps=early, prefetched_steps=prefetched)
    return replace(config, table_bytes=table_bytes + max(0, HALF_AN_SM + 2048 - config.shared_bytes) * alone)


def _prologue(problem: Problem, epilogues: Sequence[EpilogueEmitter], tokens: int, padded: int) -> tuple[str, int]:
    """The function that computes the left operand and the row tables, and the tables' bytes with its scratch."""
    region, workers, a = problem.region, FewRowsConfig.workers, problem.matmul.a
    row_threads = workers // power_of_two(tokens)
    layout = ThreadLayout(workers, row_threads, LANES, ceil_div(region.estimate(problem.k), row_threads * LANES))
    emitter = PatchEmitter(region, layout, problem.m, problem.k)
    rows, columns = frame = emitter.frame
    # The layout of TMA's boxes, one after another, each with one swizzled line a token.
    length = LINE // a.dtype.itemsize
    offset = (columns.index // length * padded + rows.index) * length + columns.index % length
    start, run = emitter.access(TensorType.dense(a.dtype, ()), offset)
    emitter.write(f"shared(operand, {emitter.index(start)}, {LINE})", a, frame.position, run, frame.masks)
    for epilogue in epilogues:
        epilogue.fill(emitter, rows, "row", [*rows.masks, FIRST_OF_ROW])
    name, table_bytes = region.constant(layout), epilogues[-1].table_end
    first = f"row, column, scratch = row_of({name}, thread), column_of({name}, thread), tables + {table_bytes}"
    lines = [first, *emitter.waiting_lines()]
    return problem.function("fill_rows", "thread, _, operand, tables", lines), table_bytes + emitter.scratch_bytes

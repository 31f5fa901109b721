"""A matmul of many rows, or a batched or grouped one, and its epilogue, on the gemm skeleton."""

from dataclasses import replace

from fp8ir.backends.cuda.config import SHARED_LIMIT, WARP, GemmConfig
from fp8ir.backends.cuda.kernel import Kernel
from fp8ir.backends.cuda.lowering.boxes import Boxed, BoxEmitter
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.epilogue import EPILOGUE_PARAMETERS
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Frame, axis, no_axis
from fp8ir.backends.cuda.lowering.problem import SCALES_PARAMETERS, Problem, is_stack
from fp8ir.backends.cuda.lowering.region import KernelRegion
from fp8ir.backends.cuda.lowering.tiling import cycles, tilings
from fp8ir.ir import Fp8irError
from fp8ir.ir.size import minimum
from fp8ir.ir.target import MANY

MOST_STAGES = 8
SHORT_K = 1024
"""Up to here a tall matmul waits for memory, and gains by claiming its tiles. A longer one would lose up to 1%."""
QUEUE_LENGTH = 2 * MOST_STAGES
"""The loads are at most a tile a stage ahead of the products, and those a tile or two ahead of any other warp."""

CALL = """gemm(
    config, extents=extents, group_end=group_end, layers=layers, scales=(first_scales, second_scales),
    fill_rows=fill_rows, fill_columns=fill_columns, epilogue=epilogue,
)"""


def lower_gemm(region: KernelRegion) -> Kernel:
    problem = Problem(region, region.outputs)
    boxed = Boxed.of(problem)
    # A group's tile may load nothing, and then no ring holds the claims back.
    region.takes_counter = not problem.groups and region.rough(problem.m) >= MANY and region.rough(problem.k) <= SHORT_K
    configs = (replace(config, queue_length=QUEUE_LENGTH * region.takes_counter) for config in tilings(problem, boxed))
    first, *others = (_lower(problem, config, boxed) for config in configs)
    return first._replace(alternatives=tuple(others))


def _lower(problem: Problem, config: GemmConfig, boxed: Boxed) -> Kernel:
    region, height, part = problem.region, config.cluster_height, config.width // config.parts
    rows = replace(problem.rows((0, 8), 1, height), end="row_end" * config.groups_rows)
    columns = axis(COLUMN, problem.n, "column", range(0, config.chunk, 8), 2, config.panel_width)
    emitter = BoxEmitter(problem, Frame(rows, columns), config, boxed)
    for node, name in region.outputs:
        emitter.store_result(node, name)
    config = _fit(replace(config, table_bytes=emitter.table_end), problem)
    maps = [problem.left_map(config.height), *problem.panel_maps(config.right_box_rows, streams=config.streams)]
    short_rows = config.short_rows if config.groups_rows else (problem.m - 1) % config.height + 1
    maps += [*boxed.maps(problem, config), problem.left_map(short_rows)]
    scaled_rows = problem.rows(range(0, config.height, WARP), 1, height)
    scaled_columns = axis(COLUMN, problem.n, "column + own_column", range(0, part, WARP), 1, config.panel_width)
    scaled = scaled_rows, scaled_columns if config.column_scales else None
    functions = [
        problem.extents(),
        _group_end(problem),
        _layers(problem),
        problem.function("first_scales", SCALES_PARAMETERS, problem.scale_lines(0, *scaled, config.scale_offsets)),
        problem.function("second_scales", SCALES_PARAMETERS, problem.scale_lines(-1, *scaled, config.scale_offsets)),
        problem.function("fill_rows", "row, column, entry, tables", emitter.row_filler(height).lines),
        problem.function("fill_columns", "column, entry, tables", emitter.column_filler(2).lines),
        problem.function("epilogue", f"{EPILOGUE_PARAMETERS}, boxed, box", emitter.lines),
    ]
    tiles = config.cover(problem.m + problem.groups * config.groups_rows * height, problem.n) * problem.batches
    clusters = minimum(tiles * (1 + config.halves), region.target.sm_count // config.cluster)
    summary = f"{'grouped ' if problem.groups else 'batched ' * config.batched}gemm"
    summary += f", {problem.matmul.accumulate}"
    summary += ", block scales" * bool(problem.matmul.k_blocks) + ", gated" * (config.panels > 1)
    kernel = region.kernel(config, functions, CALL, clusters * config.cluster, summary, config.cluster, maps)
    return kernel._replace(cycles=region.outside(cycles(problem, config, problem.m)))


def _group_end(problem: Problem) -> str:
    ends = problem.matmul.ends
    if ends is None:
        return problem.region.function("group_end", "row", ["return 0"])
    emitter = Emitter(problem.region, Frame(axis(ROW, problem.groups, "row", [0], 1, 1), no_axis(COLUMN)))
    value = emitter.value(ends, emitter.frame.rows.index)
    return problem.region.function("group_end", "row", [*emitter.lines, f"return only({value})"])


def _layers(problem: Problem) -> str:
    """Which matrix of its stack each operand gives to a group."""
    operands = problem.matmul.a, problem.panels[0].matmul.b, problem.panels[-1].matmul.b
    layers = ", ".join("group" if is_stack(operand) else "0" for operand in operands)
    return problem.region.function("layers", "group", [f"return {layers}"])


def _fit(config: GemmConfig, problem: Problem) -> GemmConfig:
    """As many stages as shared memory holds."""
    for stages in range(MOST_STAGES, 1, -1):
        if (fitted := replace(config, stages=stages)).shared_bytes <= SHARED_LIMIT:
            return fitted
    raise Fp8irError("this matmul's epilogue reads too many vectors for one kernel.", problem.matmul.location)

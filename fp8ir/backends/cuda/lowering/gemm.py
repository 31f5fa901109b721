"""A matmul of many rows, or a batched or grouped one, and its epilogue, on the gemm skeleton."""

from dataclasses import replace

from fp8ir.backends.cuda.config import SHARED_LIMIT, WARP, GemmConfig
from fp8ir.backends.cuda.kernel import Kernel, TensorMap
from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.epilogue import EPILOGUE_PARAMETERS, EpilogueEmitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Frame, axis, no_axis
from fp8ir.backends.cuda.lowering.problem import SCALES_PARAMETERS, Problem, is_stack
from fp8ir.backends.cuda.lowering.region import Region
from fp8ir.backends.cuda.lowering.tiling import cycles, tilings
from fp8ir.ir import Fp8irError, Node, Param, Size
from fp8ir.ir.indexing import address
from fp8ir.ir.size import ceil_div, minimum, substitute, symbols
from fp8ir.ir.types import ALIGNED

MOST_STAGES = 8

CALL = """gemm(
    config, extents=extents, group_end=group_end, layers=layers, scales=(first_scales, second_scales),
    fill_rows=fill_rows, fill_columns=fill_columns, epilogue=epilogue,
)"""


def lower_gemm(region: Region) -> Kernel:
    problem = Problem(region, region.outputs)
    first, *others = (_lower(problem, config) for config in tilings(problem))
    return first._replace(alternatives=tuple(others))


class BoxEmitter(EpilogueEmitter):
    """The first input that TMA can bring to the result's boxes is read from there."""

    def __init__(self, problem: Problem, frame: Frame, config: GemmConfig) -> None:
        super().__init__(problem, frame, (config.height, config.panel_width))
        self._config = config
        self.input_map: TensorMap | None = None

    def compute(self, node: Node, position: Size) -> str:
        fits = isinstance(node, Param) and node.dtype.itemsize == self._config.store_itemsize == 2
        if fits and not self.input_map:
            self.input_map = _box_map(self._problem, self._config, self.frame, node, position, self.region.inputs[node])
            if self.input_map:
                read = f'from_box(box, "{node.dtype}", {self._config.chunk})'
                return self.define(f"arrange({read}, {self.frame.shape})", early=True)
        return super().compute(node, position)

    def store_boxed(self, node: Node, name: str) -> None:
        """Into the warp's box, from where TMA takes it; unless the box would reach another group."""
        value, _, saturate = self.unrounded(node, self.frame.position)
        self.emit(f'to_box(box, spread({value}, {self.frame.shape}), "{node.dtype}", {saturate})')
        if self._config.stacks_rows:
            with self.block("if not boxed:"):
                self.store(node, self.frame.position, name, self.frame.masks)


def _lower(problem: Problem, config: GemmConfig) -> Kernel:
    region, whole = problem.region, problem.whole
    config = replace(config, chunk=64 if config.panel_width % 64 == 0 else 32)
    height, part = config.cluster_height, config.width // config.parts
    maps = [problem.left_map(config.height), *problem.panel_maps(config.right_box_rows)]
    boxed = None
    for node, name in region.outputs:
        if not boxed and (result_map := _box_map(problem, config, whole, node, whole.position, name)):
            boxed, config = node, replace(config, store_itemsize=node.dtype.itemsize)
            maps.append(result_map)
    rows = replace(problem.rows((0, 8), 1, height), end="row_end" * config.groups_rows)
    frame = Frame(rows, axis(COLUMN, problem.n, "column", range(0, config.chunk, 8), 2, config.panel_width))
    emitter = BoxEmitter(problem, frame, config)
    for node, name in region.outputs:
        if node is boxed:
            emitter.store_boxed(node, name)
        else:
            emitter.store(node, frame.position, name, frame.masks)
    maps += [emitter.input_map] if emitter.input_map else []
    config = _fit(replace(config, boxed_input=bool(emitter.input_map), table_bytes=emitter.table_end), problem)
    scaled_rows = problem.rows(range(0, config.height, WARP), 1, height)
    scaled_columns = axis(COLUMN, problem.n, "column + own_column", range(0, part, WARP), 1, config.panel_width)
    scaled = scaled_rows, scaled_columns if config.column_scales else None
    functions = [
        problem.extents(),
        _group_end(problem),
        _layers(problem),
        problem.function("first_scales", SCALES_PARAMETERS, problem.scale_lines(0, *scaled)),
        problem.function("second_scales", SCALES_PARAMETERS, problem.scale_lines(-1, *scaled)),
        problem.function("fill_rows", "row, column, entry, tables", emitter.row_filler(height).lines),
        problem.function("fill_columns", "column, entry, tables", emitter.column_filler(2).lines),
        problem.function("epilogue", f"{EPILOGUE_PARAMETERS}, boxed, box", emitter.lines),
    ]
    down = ceil_div(problem.m, height) * problem.batches + problem.groups * config.groups_rows
    clusters = minimum(down * ceil_div(problem.n, config.panel_width), region.target.sm_count // config.cluster)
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


def _box_map(
    problem: Problem, config: GemmConfig, frame: Frame, node: Node, position: Size, name: str
) -> TensorMap | None:
    """For a tensor whose elements at the frame's points are rows that TMA can move: in whole units of 16 bytes."""
    offset, itemsize = address(node.type, position), node.dtype.itemsize
    corner = dict.fromkeys(symbols(frame.position) - set(problem.region.body.symbols), 0)
    start = substitute(offset, corner)
    pitch = substitute(offset, corner | {frame.rows.run: 1}) - start
    matrix = pitch != 0 and offset == start + frame.rows.index * pitch + frame.columns.index
    known = symbols(start) <= set(problem.region.body.symbols)
    if not (matrix and known and itemsize <= 2 and node.type.align_at(start, pitch, problem.n) == ALIGNED):
        return None
    extents = problem.whole.rows.extent, problem.n, pitch * itemsize
    argument = problem.region.arguments.index(name)
    return TensorMap(argument, start * itemsize, itemsize, *extents, config.box_rows, config.chunk)


def _fit(config: GemmConfig, problem: Problem) -> GemmConfig:
    """As many stages as shared memory holds."""
    for stages in range(MOST_STAGES, 1, -1):
        if (fitted := replace(config, stages=stages)).shared_bytes <= SHARED_LIMIT:
            return fitted
    raise Fp8irError("this matmul's epilogue reads too many vectors for one kernel.", problem.matmul.location)

"""The function in which the few-rows kernel dequantizes one step of a panel's weights, in registers."""

from dataclasses import replace

from fp8ir.backends.cuda.lowering.emitter import Emitter
from fp8ir.backends.cuda.lowering.frame import COLUMN, ROW, Frame, axis
from fp8ir.backends.cuda.lowering.problem import Problem, stored_weight
from fp8ir.ir import DType, Node, Size, symbol
from fp8ir.ir.target import K_STEP, WEIGHT_ROWS

WEIGHTS_PARAMETERS = "column, own_column, step, own_k, codes, landed, phase"


class WeightEmitter(Emitter):
    """Its rows are the result's columns, and its columns run along K. The codes come from the ring."""

    def __init__(self, problem: Problem, codes: Node) -> None:
        lines, starts = axis(ROW, problem.n, "column + own_column", (0, 8), 1, WEIGHT_ROWS), range(0, K_STEP, 8)
        if problem.k % K_STEP == 0:  # with the step a symbol of its own, a scale of a whole step is loaded once
            step = symbol("step", problem.k // K_STEP) * K_STEP
            along = replace(axis(COLUMN, K_STEP, "own_k", starts, 2, K_STEP), base=step)
        else:
            along = axis(COLUMN, problem.k, f"step * {K_STEP} + own_k", starts, 2, K_STEP)
        super().__init__(problem.region, Frame(lines, along))
        self._codes = codes

    def compute(self, node: Node, position: Size) -> str:
        if node is not self._codes:
            return super().compute(node, position)
        self.emit("wait(landed, phase)")
        return self.define(f'arrange(from_operand(codes, own_column, own_k, "{node.dtype}"), {self.frame.shape})')


def weight_lines(problem: Problem, panel: int) -> list[str]:
    """Past the end of K the weights are zeros, whatever their expression makes of the codes there."""
    matmul, first = problem.panels[panel]
    emitter = WeightEmitter(problem, stored_weight(matmul).codes)
    lines, along = emitter.frame
    position = along.index * matmul.shape[-1] + first + lines.index
    value, dtype, saturate = emitter.unrounded(matmul.b, position)
    if saturate or dtype.wide is not DType.f32:  # else the rounding on the way to the tensor cores is the op's own
        value = emitter.value(matmul.b, position)
    for mask in along.masks:
        value = f"where({mask}, {value}, 0)"
    return [*emitter.lines, f"return broadcast({value}, {emitter.frame.shape})"]

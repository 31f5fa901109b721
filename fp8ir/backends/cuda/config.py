"""The values that specialize the skeletons, with the shared-memory layout that follows from them."""

from dataclasses import dataclass
from typing import Any

from fp8ir.ir.size import ceil_div, round_up
from fp8ir.ir.target import K_STEP, WEIGHT_ROWS

WARP, WARPGROUP = 32, 128
SHARED_LIMIT = 227 * 1024
BARRIER_BYTES = 256
LINE = 128
"""Bytes in a row of an operand's box: the longest that TMA can swizzle."""
STAGED_RUN = 4
"""Rows or columns whose table entries one thread fills."""


class Config:
    """A skeleton reads a config's attributes as compile-time constants."""

    threads: int
    blocks_per_sm: int
    shared_bytes: int


@dataclass(frozen=True)
class ThreadLayout(Config):
    """How a block's threads cover a patch of rows and columns.

    Adjacent threads lie along a row, unless `down` is more than 1. Then that many lie down a column, and each holds
    a block of elements, so that it can access memory along either axis: a transpose in registers.
    """

    threads: int
    row_threads: int
    lanes: int  # adjacent columns that a thread accesses at once
    runs: int  # such accesses along a row
    down: int = 1
    cluster: int = 1  # blocks that share the patch, side by side
    row_lanes: int = 1  # adjacent rows that a thread holds

    @property
    def held(self) -> int:
        """A thread's elements."""
        return self.lanes * self.runs * self.row_lanes

    @property
    def block_rows(self) -> int:
        return self.threads // self.row_threads * self.row_lanes

    @property
    def block_columns(self) -> int:
        return self.cluster * self.row_threads * self.lanes * self.runs

    @property
    def scratch_bytes(self) -> int:
        """For one reduction: a value from each warp and each block, for each of its rows."""
        return round_up(8 * (self.threads // WARP + self.cluster), 16) * self.down * self.row_lanes


@dataclass(frozen=True)
class RowsConfig(Config):
    threads: int
    blocks_per_sm: int
    shared_bytes: int


@dataclass(frozen=True)
class ProductConfig(Config):
    """Shared memory holds the stages, the skeleton's own buffers, the barriers, then the epilogue's tables."""

    formats: str  # of wgmma's two operands, as it spells them
    panels: int
    stages: int
    table_bytes: int
    k_group: int  # products in a partial sum: 128, or fewer if a scale changes sooner

    @property
    def stage_bytes(self) -> int:
        raise NotImplementedError

    @property
    def buffer_bytes(self) -> int:
        raise NotImplementedError

    @property
    def buffers_at(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def barriers_at(self) -> int:
        return self.buffers_at + self.buffer_bytes

    @property
    def tables_at(self) -> int:
        return self.barriers_at + BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:  # type: ignore[override]
        return self.tables_at + self.table_bytes


@dataclass(frozen=True)
class GemmConfig(ProductConfig):
    height: int
    width: int  # columns of the accumulator, over all panels
    promoted: bool
    cluster: int  # blocks, one above the other, that share the right operand's loads
    box_itemsize: int  # of the epilogue's matrices that TMA moves through shared memory
    boxed_results: int
    boxed_inputs: int
    parts: int  # of the columns, whose partial sums take turns in the same registers
    scaled: bool = False  # whether scales vary along K
    column_scales: int = 0  # how many of those a part has, if its columns' differ
    batched: bool = False
    groups: int = 0  # of a grouped matmul
    groups_rows: bool = False  # else they divide K
    streams: bool = False  # whether the right operand is read once, so that L2 need not keep it
    queue_length: int = 0  # of the tiles that a block has claimed; 0 if blocks take turns

    blocks_per_sm = 1
    warp_rows = 16
    short_rows = 32  # of the left operand, which a tile loads if no more are left of its group
    entry_bytes = 16  # of the queue
    band_rows = 2048  # to go down before the next column of tiles, so that the running blocks share operands in L2

    @property
    def multiplying_warps(self) -> int:
        return self.height // self.warp_rows

    @property
    def threads(self) -> int:  # type: ignore[override]
        return WARPGROUP + self.multiplying_warps * WARP

    @property
    def panel_width(self) -> int:
        return self.width // self.panels

    @property
    def halves(self) -> bool:
        """Whether a tile may be half as wide: in a short last wave, or where the columns end."""
        return self.panel_width == 256

    @property
    def right_boxes(self) -> int:
        """The loads that a stage of the right operand takes."""
        return max(self.panels, self.cluster, 1 + self.halves)

    @property
    def right_box_rows(self) -> int:
        return self.width // self.right_boxes

    @property
    def cluster_height(self) -> int:
        return self.height * self.cluster

    def grid(self, rows: Any, n: Any) -> tuple[Any, Any, Any]:
        """A matrix's rows of whole clusters, its odd row of tiles, and its columns. For sizes and for registers."""
        high = (rows + self.height - 1) // self.height
        return high // self.cluster, high % self.cluster, (n + self.panel_width - 1) // self.panel_width

    def cover(self, rows: Any, n: Any) -> Any:
        """How many clusters' tiles a matrix takes. In the odd row, a cluster's blocks lie side by side."""
        paired, odd, across = self.grid(rows, n)
        return paired * across + odd * ((across + 1) // 2)

    @property
    def stage_bytes(self) -> int:
        return (self.height + self.width) * K_STEP

    @property
    def scale_offsets(self) -> tuple[int, ...]:
        """Along K, of the partial sums whose scales a warp loads together: it has every second step.

        A load takes over two steps' time while the ring is being filled, so one at a time would not keep up.
        """
        return (0, 2 * K_STEP) if self.k_group == K_STEP else tuple(range(0, K_STEP, self.k_group))

    @property
    def serving_warps(self) -> int:
        return 1 if self.scaled else 3

    @property
    def groups_k(self) -> bool:
        return self.groups > 0 and not self.groups_rows

    @property
    def stacks_rows(self) -> bool:
        """Whether other matrices' rows follow a matrix's last."""
        return self.batched or self.groups_rows

    @property
    def box_rows(self) -> int:
        return self.warp_rows if self.stacks_rows else self.height

    @property
    def chunk(self) -> int:
        """The columns of a box, which the epilogue takes at once."""
        return 64 if self.panel_width % 64 == 0 else 32

    @property
    def chunks(self) -> int:
        return self.panel_width // self.chunk

    @property
    def box_bytes(self) -> int:
        return self.box_rows * self.chunk * self.box_itemsize

    @property
    def tile_bytes(self) -> int:
        return self.height * self.panel_width * self.box_itemsize

    @property
    def loaded_boxes(self) -> int:
        return self.boxed_inputs * self.height // self.box_rows * self.chunks

    @property
    def tensor_maps(self) -> int:
        return 2 + self.panels + self.boxed_results + self.boxed_inputs

    @property
    def scale_bytes(self) -> int:
        """For one partial sum."""
        return (self.height + self.column_scales) * 4 * self.scaled

    @property
    def scales_at(self) -> int:
        return self.buffers_at + max(self.boxed_results, self.boxed_inputs) * self.tile_bytes

    @property
    def queue_at(self) -> int:
        return self.scales_at + self.stages * (K_STEP // self.k_group) * self.parts * self.scale_bytes

    @property
    def groups_at(self) -> int:
        return self.queue_at + self.queue_length * self.entry_bytes

    @property
    def buffer_bytes(self) -> int:
        return self.groups_at - self.buffers_at + (self.groups and round_up(8 * (self.groups + 2), 16))


@dataclass(frozen=True)
class FewRowsConfig(ProductConfig):
    tokens: int  # a multiple of 8
    cluster: int
    rings: int  # among which the stages are divided
    resident_steps: int  # stages' worth of the left operand that a prologue writes; 0 without one
    blocks_per_sm: int
    early_steps: int = 0  # of weights, loaded while the previous kernel still runs
    prefetched_steps: int = 0  # of weights after those, that each warpgroup asks L2 for meanwhile
    token_itemsize: int = 1  # with 2, the weights are dequantized to the tokens' dtype

    workers = 2 * WARPGROUP
    panel_width = WEIGHT_ROWS
    sums_pitch = 4 * (panel_width + 4)  # padded, so that a warp's writes fall in different banks

    @property
    def threads(self) -> int:  # type: ignore[override]
        return self.workers + (1 + self.rings) * WARP

    @property
    def parts(self) -> int:
        """Ranges of K."""
        return self.cluster * self.rings

    @property
    def ring_stages(self) -> int:
        return self.stages // self.rings

    @property
    def weight_bytes(self) -> int:
        return self.panel_width * K_STEP

    @property
    def token_box_bytes(self) -> int:
        return self.tokens * LINE

    @property
    def token_bytes(self) -> int:
        return self.token_box_bytes * self.token_itemsize

    @property
    def stage_bytes(self) -> int:
        return self.panels * self.weight_bytes + (0 if self.resident_steps else self.token_bytes)

    @property
    def owned_tokens(self) -> int:
        """Each block of a cluster adds up the partial sums of this many tokens."""
        return ceil_div(self.tokens, self.cluster)

    @property
    def sums_at(self) -> int:
        return self.buffers_at + self.resident_steps * self.token_bytes

    @property
    def buffer_bytes(self) -> int:
        return self.resident_steps * self.token_bytes + self.panels * self.parts * self.owned_tokens * self.sums_pitch

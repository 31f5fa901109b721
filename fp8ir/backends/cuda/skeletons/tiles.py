"""Which tile of which matrix a block of the large matmul works on.

A grouped matmul first builds a table in shared memory: where each group starts, and how many clusters' tiles come
before it. The entries are made to rise and stay inside the operands, whatever the caller's boundaries are. One
more group holds the rows past the last boundary; it has no products, so those rows become zeros.
"""

from typing import Any, NamedTuple

from fp8ir.backends.cuda.config import WARP, GemmConfig
from fp8ir.backends.cuda.device.memory import read_words, shared_start, write_words
from fp8ir.backends.cuda.device.scalar import I32, Number, scalar
from fp8ir.backends.cuda.device.staging import Register, device, staged
from fp8ir.backends.cuda.device.threads import div, from_lane, int32, mod, running, special

START, TILES_BEFORE = 0, 1


class Tile(NamedTuple):
    group: Any  # or batch
    row: Any
    row_end: Any  # of the group
    column: Any
    k_start: Any
    k_end: Any
    whole: Any  # else it has only the first half of its columns
    alone: Any  # in the last of an odd number of rows of tiles, where a cluster's blocks lie side by side


@staged
def _entry(config: GemmConfig, group: Number, field: int) -> Register:
    return read_words(shared_start() + config.groups_at + scalar(group, I32) * 8 + field * 4, 4)[0]


@staged
def _set_entry(config: GemmConfig, group: Number, start: Number, tiles: Number) -> None:
    write_words(shared_start() + config.groups_at + scalar(group, I32) * 8, [scalar(start, I32), scalar(tiles, I32)], 8)


@staged
def _grid(config: GemmConfig, rows: Number, n: Number) -> tuple[Register, Register, Register]:
    return config.grid(scalar(rows, I32), scalar(n, I32))


@staged
def _cover(config: GemmConfig, rows: Number, n: Number) -> Register:
    return config.cover(scalar(rows, I32), scalar(n, I32))


def group_table(config: GemmConfig, group_end: Any) -> Any:
    def fill(args: Any, size: Any, n: Any) -> None:
        """For one warp. `size` is that of the axis which the groups divide."""
        lane, reached, tiles = special("laneid"), int32(0), int32(0)
        for first in range(0, config.groups + 2, WARP):
            group = first + lane
            given = min(max(group_end(args, min(max(group - 1, 0), config.groups - 1)), 0), size)
            start = running("max", max(0 if group == 0 else size if group > config.groups else given, reached))
            below = from_lane("up", start, 1)
            rows = start - (below if lane else reached)
            before = running("sum", _cover(config, rows, n)) + tiles
            if group <= config.groups + 1:
                _set_entry(config, group, start, before)
            reached, tiles = from_lane("idx", start, WARP - 1), from_lane("idx", before, WARP - 1)

    return device(fill)


def tile_order(config: GemmConfig) -> tuple[Any, Any, Any]:
    """Functions of the problem's extents: to count the tiles, to find one, and to name a block's likely first."""
    wide, halvings, place = config.panel_width, config.groups.bit_length(), _placer(config)

    def count(extents: Any) -> tuple[Any, Any]:
        """All blocks' tiles, and the clusters' tiles before those that are cut in halves."""
        m, n, _, batches = extents
        tiles = (
            _entry(config, config.groups + 1, TILES_BEFORE) if config.groups_rows else _cover(config, m, n) * batches
        )
        clusters = div(special("nctaid.x"), config.cluster)
        last_wave = mod(tiles, clusters)
        halved = last_wave if config.halves and 2 * last_wave <= clusters else int32(0)
        return int32((tiles + halved) * config.cluster), int32(tiles - halved)

    def find(extents: Any, uncut: Any, tile: Any) -> Any:
        m, n, k, _ = extents
        number, half, group = div(tile, config.cluster), int32(0), int32(0)
        whole = not config.halves or number < uncut
        if not whole:
            number, half = int32(uncut + div(number - uncut, 2)), mod(number - uncut, 2)
        top, bottom, k_start, k_end = int32(0), int32(m), int32(0), int32(k)
        if config.groups_rows:
            for halving in range(halvings):
                probe = int32(min(group + ((1 << halvings - 1) >> halving), config.groups))
                group = probe if _entry(config, probe, TILES_BEFORE) <= number else group
            top, bottom = _entry(config, group, START), _entry(config, group + 1, START)
            number = int32(number - _entry(config, group, TILES_BEFORE))
            k_end = int32(0) if group == config.groups else k_end
        elif config.batched:
            group, number = div(number, _cover(config, m, n)), mod(number, _cover(config, m, n))
            if config.groups:
                k_start, k_end = _entry(config, group, START), _entry(config, group + 1, START)
        row, column, alone = place(number, mod(tile, config.cluster), int32(bottom - top), n)
        column = int32(column + half * (wide // 2))
        whole = not config.halves or (whole and column + wide // 2 < n)
        return Tile(group, int32(top + row), bottom, column, k_start, k_end, whole, alone)

    count_tiles, find_tile = device(count), device(find)

    def first(extents: Any, tile: Any) -> Any:
        tiles, uncut = count_tiles(extents)
        return find_tile(extents, uncut, min(tile, tiles - 1))

    def guess(extents: Any, tile: Any) -> Any:
        """The groups' boundaries cannot be read yet, so each group is taken to have one row."""
        _, _, across = _grid(config, 1, extents[1])
        return Tile(div(tile, across), 0, 1, int32(mod(tile, across) * wide), 0, extents[2], True, True)

    return count_tiles, find_tile, device(guess if config.groups_rows else first)


def _placer(config: GemmConfig) -> Any:
    band = config.band_rows // config.cluster_height

    def place(number: Any, rank: Any, rows: Any, n: Any) -> tuple[Any, Any, Any]:
        """Within a matrix, clusters go down a band, then across. An odd row's tile comes between its two columns."""
        paired, odd, across = _grid(config, rows, n)
        above, within = int32(div(number, band * across) * band), mod(number, band * across)
        column, row, alone = div(within, band), mod(within, band), False
        down = int32(paired - above)
        if down < band:  # only the last band takes a real division
            pair, turn = div(within, 2 * down + odd), mod(within, 2 * down + odd)
            alone, second = odd == 1 and turn == down, turn >= down + odd
            column, row = int32(2 * pair + (rank if alone else second)), int32(turn - second * (down + odd))
        row = int32((above + row) * config.cluster_height + (0 if alone else rank * config.height))
        if alone and column == across:  # a block with nothing to do
            row, column = rows, int32(0)
        return row, int32(column * config.panel_width), alone

    return device(place)

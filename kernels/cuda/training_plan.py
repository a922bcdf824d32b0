"""Launch shapes for the iterative fits, as pure functions of the job's shape and the GPU."""

from typing import NamedTuple

from .launch import WARP, Gpu
from .plan import WIDEST_NARROW, Shape, Tile, ceil_div, power_above

PACKED_ITEMS = 16  # in one program: a packed column of a row is then two whole sectors of float32

_SCRATCH_BYTES = 1 << 29
_SMALL_TILE_BYTES = 3072
_FIT_THE_LOWER_CAP = (80, 90)  # on other GPUs, small tiles spill from 128 registers under some Tritons
_PACKED_REGISTERS = 120  # for a thread's share of a tile and of the parameters


class Load(NamedTuple):
    """What a fit by SGD adds to the shape of its rows."""

    batch_size: int
    itemsize: int  # of the arithmetic
    weighted: bool
    vector: int  # columns of x in one load
    n_extras: int  # sets of parameters besides the values and the gradient: penalty, velocity, last epoch's


class Sgd(NamedTuple):
    items: int  # in one program: PACKED_ITEMS, which it transposes into scratch, or 1, read in place
    rows: int  # in a tile
    columns: int  # in a tile, or the features of packed items
    pack_rows: int  # transposed at a time
    warps: int
    n_programs: int
    scratch: int  # values for each program
    registers: int = 255  # for a thread; left to choose, the assembler spills to fit more warps


def _power_below(n: int) -> int:
    return power_above(n + 1) // 2


def _fills(n_items: int, gpu: Gpu) -> bool:
    """Whether packs of so many items at once give every processor work."""
    return n_items >= PACKED_ITEMS * gpu.n_processors


def _packed(shape: Shape, load: Load, wanted: int, gpu: Gpu) -> Sgd | None:
    """One warp a program. A thread holds 16 bytes of each parameter, and of each column of some rows."""
    d, width = shape.n_features, shape.n_features + 1 + load.weighted
    spare = _PACKED_REGISTERS - 4 * (d + 1) * (2 + load.n_extras) - 32 * (load.n_extras > 0)
    if not 0 < d <= WIDEST_NARROW or shape.ragged or spare < 24:
        return None
    row_bytes = width * PACKED_ITEMS * load.itemsize
    rows = min(wanted, max(32 // load.itemsize, _power_below(spare * 4 * WARP // row_bytes)))
    small = rows * row_bytes <= _SMALL_TILE_BYTES and d <= 2 and not load.n_extras  # so more warps fit
    small = small and gpu.capability in _FIT_THE_LOWER_CAP
    in_scratch = _SCRATCH_BYTES // max(1, shape.longest * row_bytes)
    at_once = min(gpu.n_processors * (16 if small else 8), in_scratch)
    if not _fills(min(shape.n_items, at_once * PACKED_ITEMS), gpu):
        return None
    n_programs, scratch = (
        min(at_once, ceil_div(shape.n_items, PACKED_ITEMS)),
        shape.longest * width * PACKED_ITEMS,
    )
    pack_rows = _power_below(_SMALL_TILE_BYTES * (1 if small or load.n_extras else 2) // row_bytes)
    return Sgd(PACKED_ITEMS, rows, d, pack_rows, 1, n_programs, scratch, 128 if small else 255)


def sgd(shape: Shape, load: Load, gpu: Gpu) -> Sgd:
    """Gathering shuffled narrow rows wastes most of each sector, so items that share an order are packed."""
    wanted, columns = power_above(max(2, min(load.batch_size, shape.typical))), power_above(shape.n_features)
    if packed := _packed(shape, load, wanted, gpu):
        return packed
    # A thread holds two tiles, and an address for each of its loads.
    most = min(8 * load.vector, 128 // load.itemsize) // (1, 2, 4, 4)[load.n_extras]
    if load.itemsize == 8 and load.vector == 4 and load.n_extras == 3:  # and four columns of five sets
        most //= 2
    most_warps = 4 if columns <= 512 else 8
    rows = min(wanted, 128, max(2, most_warps * WARP * most // columns))
    warps = min(max(1, rows * columns // (WARP * min(most, 8)), rows // WARP), most_warps)
    small = most == 32 and rows * columns <= 8 * WARP * warps and not load.weighted  # so it needs many warps
    return Sgd(1, rows, columns, 0, warps, shape.n_items, 0, 96 if small else 255)


def item_tile(n_features: int, has_moments: bool) -> Tile:
    """For `each_item`: items by columns, with one value a thread, so that no sum depends on the batch."""
    columns = min(power_above(n_features + 2), 8 * WARP if has_moments else WARP)
    return Tile(max(1, WARP // columns), columns, max(1, columns // WARP))


def float64_tile(n_columns: int, n_rows: int) -> Tile:
    """Whole rows of float64, sixteen values a thread."""
    columns = power_above(n_columns)
    rows = min(power_above(max(2, n_rows)), 32, max(2, 2048 // columns))
    return Tile(rows, columns, max(1, rows * columns // (16 * WARP)))

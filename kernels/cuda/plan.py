"""Launch shapes for the exact fits, as pure functions of the job's shape and the GPU."""

import math
from typing import NamedTuple

from torch import Tensor

from ..rows import Rows
from ..rules import WIDEST_NARROW as WIDEST_NARROW
from .launch import WARP, Gpu

WIDEST_TILED = 64  # features whose moments fit the registers of two warps
WIDEST_ELIMINATED = 199  # and those that `wide_factor` factors sooner than torch
LONGEST_SUM = 1024  # terms in one running sum
SCRATCH_BYTES = 1 << 28

_FLOAT64_TENSOR_CORES = (80, 90)  # elsewhere a product holds both operands whole in registers
_LONGEST_PRODUCT = 4096  # rows in one matrix product
_SHARED_FEATURES = range(3, 257)
_LEAST_SHARED_WORK = 1 << 16  # targets times squared features; less leaves most of a GPU idle
_MOST_STEP_LANES = 8 * WARP  # which still leaves each thread all its registers
_BUSY_WARPS = 16  # on each processor, to hide the latency of memory


class Shape(NamedTuple):
    """All that the planner knows of a job."""

    n_items: int
    n_features: int
    longest: int
    typical: int  # rows in an item
    itemsize: int  # of x
    vector: int  # from `vector_of`
    weighted: bool
    ragged: bool
    time_first: bool  # neighbours in y's memory belong to different items


def vector_of(x: Tensor, levels: list[tuple[int, int, int, int]]) -> int:
    """How many columns of x one aligned load can take. `levels` are those of its `Rows`."""
    if x.stride(-1) != 1 or x.data_ptr() % 16:
        return 1
    return math.gcd(16 // x.element_size(), x.shape[-1], x.stride(-2), *(level[1] for level in levels))


def shape_of(rows: Rows) -> Shape:
    x, y, n_items, typical, ragged = rows.x, rows.y, rows.n_items, rows.longest, rows.starts is not None
    if ragged:
        n_positions = y.numel() if rows.index is None else rows.index.numel()
        typical = min(typical, n_positions // max(n_items, 1))
    n_features, itemsize, y_strides = x.shape[-1], x.element_size(), y.stride()
    vector = vector_of(x, rows.levels())
    time_first = not ragged and y_strides[-1] > 1 and 1 in y_strides
    weighted = rows.weights is not None
    return Shape(n_items, n_features, rows.longest, typical, itemsize, vector, weighted, ragged, time_first)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def _clamp(n: int, least: int, most: int) -> int:
    return max(least, min(n, most))


class Narrow(NamedTuple):
    n_programs: int  # of one warp, or of one item
    lanes: int  # threads for each item
    unroll: int  # rows that each thread has in flight


def narrow(shape: Shape, gpu: Gpu) -> Narrow:
    """Few lanes spare the sums across them and the factorisations they repeat; many read in longer runs."""
    d = shape.n_features
    if shape.time_first or shape.typical <= 16:
        lanes = 1
    else:
        lanes = max(4, power_above(shape.typical // (16 if d <= 3 else 32 if d <= 6 else 64)))
    to_fill = power_above(gpu.n_processors * _BUSY_WARPS * WARP // 2 // max(shape.n_items, 1))
    lanes = max(
        lanes,
        min(to_fill, power_above(shape.longest // 4)),
        power_above(ceil_div(shape.longest, LONGEST_SUM)),
    )
    lanes = min(lanes, WARP)
    row_bytes = (d + 1) * shape.itemsize
    unroll = 8 if row_bytes <= 12 else 4 if row_bytes <= 36 else 2
    return Narrow(ceil_div(shape.n_items * lanes, WARP), lanes, unroll)


def narrow_steps(shape: Shape, gpu: Gpu) -> Narrow:
    """For reweighting. A processor's items should stay in its cache from pass to pass, and a long one cannot
    be cut, so it may get several warps."""
    lanes = 1 if shape.typical <= 16 else max(2 if shape.time_first else 4, power_above(shape.typical // 32))
    lanes = min(WARP, max(lanes, power_above(ceil_div(shape.longest, LONGEST_SUM))))
    to_fill = power_above(resident_warps(gpu) * WARP // max(shape.n_items, 1))
    lanes = max(lanes, min(to_fill, power_above(shape.longest // 8), _MOST_STEP_LANES))
    turns = 4 if (shape.n_features + 1) * shape.itemsize <= 24 and shape.n_features <= 5 else 2
    return Narrow(ceil_div(shape.n_items * lanes, max(lanes, WARP)), lanes, turns)


def wide_step_lanes(shape: Shape) -> int:
    return _clamp(power_above(shape.typical // 32), WARP, _MOST_STEP_LANES)


def is_roomy(gpu: Gpu) -> bool:
    """Whether a narrow fit may take more registers. With fast float64, more warps are worth more."""
    return gpu.capability not in _FLOAT64_TENSOR_CORES


def scan_registers(n_features: int) -> int:
    """What a plain rolling fit needs. The assembler would take more, and leave room for too few warps."""
    return (64, 64, 80, 112, 128, 168, 168, 255, 255)[n_features]


def resident_warps(gpu: Gpu) -> int:
    """How many fit at once, however many registers they take."""
    return 8 * gpu.n_processors


def programs_with_scratch(n_wanted: int, threads: int, n_values: int, gpu: Gpu) -> int:
    """How many to launch, if each takes job after job in `n_values` of float64 memory."""
    most = min(resident_warps(gpu) * WARP // threads, SCRATCH_BYTES // (8 * n_values))
    return min(n_wanted, max(1, most))


class Tiling(NamedTuple):
    """Of `wide_moments`, which takes it as a constant."""

    blocks: int  # of 16 features
    width: int  # the power of two that covers a row
    vector: int  # features in a load
    tiles: int  # of 16 rows, in a step
    ahead: bool  # whether to load the next step before adding this one
    parts: int  # programs for each item, which take three rows of blocks each
    warps: int
    registers: int  # at most


def wide(shape: Shape, gpu: Gpu) -> Tiling:
    """As many rows in flight as leave room for 12 warps on a processor or more; with many blocks, for 8."""
    blocks = ceil_div(shape.n_features, 16)
    vector, parts = math.gcd(shape.vector, 2 * blocks), ceil_div(blocks, 3)
    layout = blocks, power_above(16 * blocks), vector
    if gpu.capability not in _FLOAT64_TENSOR_CORES:  # on one warp, a product would spill
        return Tiling(*layout, 1, False, parts, 4, 255)
    is_light = shape.itemsize == 4 and not (shape.weighted or shape.ragged)
    if blocks == 1:
        is_short = shape.typical < 512 or not is_light
        return Tiling(
            *layout, 1 if is_short else 4, is_short, parts, 1, 152 if is_light and vector > 1 else 168
        )
    if blocks == 2:
        is_whole = is_light and vector == 4
        return Tiling(*layout, 1 + is_whole, not is_whole, parts, 1, 168 if is_light else 255)
    return Tiling(*layout, 1, is_light, parts, 1, 255)


class Factor(NamedTuple):
    lanes: int  # threads for each item
    depth: int  # columns for each thread
    threads: int

    @property
    def items(self) -> int:
        """In one program."""
        return self.threads // self.lanes


def wide_factor(n_features: int) -> Factor:
    """Four columns a thread, so that small items share a warp and the work that all their lanes repeat."""
    columns = max(power_above(n_features + 1), 8)
    lanes = _clamp(columns // 4, 4, 512)
    return Factor(lanes, columns // lanes, max(lanes, WARP))


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def whole_rows(n_features: int, longest: int) -> Tile:
    """For one program an item, with about four values in each thread."""
    columns = power_above(n_features)
    warps = 1 if longest <= 64 and columns <= 16 else _clamp(columns // WARP, 4, 16)
    return Tile(max(1, WARP * warps * min(columns, 4) // columns), columns, warps)


def wide_project(n_features: int) -> Tile:
    return Tile(64, 16 if n_features + 2 <= 48 else 32, 4)


def wide_residuals(n_features: int) -> Tile:
    return Tile(32, 16, 1) if n_features <= 48 else Tile(16, 32, 1)


class Cross(NamedTuple):
    targets: int  # in one program
    columns: int  # of the design
    warps: int


def cross(n_columns: int, gpu: Gpu) -> Cross:
    columns = 16 if n_columns <= 16 else 32
    return (
        Cross(32, columns, columns // 16)
        if gpu.capability in _FLOAT64_TENSOR_CORES
        else Cross(16, columns, 4)
    )


class Shared(NamedTuple):
    """Of `shared_moments`. A program takes a block of each table for some targets."""

    targets: int
    wide: int  # a block of the design's products is two tiles of so many columns
    narrow: int  # or one, if this is 0
    warps: int
    registers: int  # at most


def shared(n_features: int, gpu: Gpu) -> Shared:
    n_products = (n_features + 1) * (n_features + 2) // 2 + 1
    widths = (16, 0) if n_products <= 16 else (32, 0) if n_products <= 32 else (32, 16)
    return (
        Shared(32, *widths, 2, 200)
        if gpu.capability in _FLOAT64_TENSOR_CORES
        else Shared(16, *widths, 4, 255)
    )


def pays_to_share(shape: Shape) -> bool:
    """Whether targets with one design are quicker together. With two features, each is read at full speed."""
    d, n = shape.n_features, shape.longest
    tables_fit = 0 < n <= _LONGEST_PRODUCT and 16 * n * (d + 2) ** 2 <= SCRATCH_BYTES
    return d in _SHARED_FEATURES and tables_fit and shape.n_items >= max(64, _LEAST_SHARED_WORK // d**2)


def items_in_scratch(n_features: int) -> int:
    """How many items' matrices of d + 2 columns fit the scratch memory."""
    return max(1, SCRATCH_BYTES // (8 * (n_features + 2) ** 2))


def piece_rows(shape: Shape, gpu: Gpu) -> int:
    """Items that one warp reads about as fast as they could be cut and merged stay whole."""
    if shape.n_features > WIDEST_TILED:
        # The pieces' sums stay small beside their rows. Ragged items are padded to the length of a piece.
        most = max(_LONGEST_PRODUCT, 8 * shape.n_features)
        return _clamp(2 * shape.typical, 2 * shape.n_features, most) if shape.ragged else most
    most, warps = 16 * LONGEST_SUM, 1
    if shape.n_features > WIDEST_NARROW:
        tiling = wide(shape, gpu)
        most, warps = _LONGEST_PRODUCT, tiling.warps * tiling.parts
    if shape.longest <= most:
        return most
    n_rows = max(shape.n_items * shape.typical, shape.longest)
    return _clamp(power_above(n_rows * warps // (2 * gpu.n_processors * _BUSY_WARPS)), LONGEST_SUM, most)


def row_splits(n_programs: int, longest: int, tile_rows: int, gpu: Gpu) -> int:
    """Among how many programs to share each item's rows, where `n_programs` alone would not fill the GPU."""
    wanted = 4 * gpu.n_processors * _BUSY_WARPS // max(n_programs, 1)
    return _clamp(wanted, 1, ceil_div(longest, tile_rows))

"""A column of labels of any type, from any library, as integer codes."""

import datetime
import importlib.util
import itertools
import zoneinfo
from collections.abc import Hashable, Sequence
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.arrays import Array, check_memory, gives_tensors, on_host, refuse_lazy
from ..core.columns import host_kernels, library_of, native, plain_values

_MOST_HASH_TABLES = 4  # each may hold every label, and one thread merges them


class Key(NamedTuple):
    """One column of labels. Its times are kept in UTC if it has a zone."""

    name: Hashable | None = None
    zone: datetime.tzinfo | None = None

    @property
    def is_local(self) -> bool:
        """Whether its clocks may differ from UTC."""
        return self.zone is not None and self.zone.utcoffset(None) != datetime.timedelta(0)


class Coded(NamedTuple):
    """Row i has label `labels[codes[i] - base]`, or none if its code is below `base`."""

    codes: np.ndarray  # (N,) int64, contiguous
    labels: np.ndarray  # sorted and distinct; some may have no rows
    base: int = 0
    keys: tuple[Key, ...] = ()


def objects(values: Any) -> np.ndarray:
    """A 1-D array of Python objects, which keeps tuples whole and times as times."""
    if not isinstance(values, np.ndarray):
        return np.fromiter(values, object, len(values))
    if values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] in ("ns", "ps", "fs", "as"):
        coarse = values.astype(f"{values.dtype.kind}8[us]")  # Python's times stop at microseconds
        exact = (coarse == values) | np.isnat(values)
        return np.where(exact, coarse.astype(object), objects(list(values)))
    return values.astype(object)


def _narrowed(values: Sequence[Any]) -> np.ndarray:
    """Numbers and NumPy's times in a type of their own where that loses nothing, or else objects."""
    kinds = set(map(type, values))
    for family, codes in (
        ((bool, np.bool_), "b"),
        ((int, np.integer), "iu"),
        ((float, np.floating), "f"),
        (np.datetime64, "M"),
    ):
        if kinds and all(issubclass(kind, family) for kind in kinds):
            array = np.array(list(values))
            if array.dtype.kind in codes:
                return array
    return objects(values)


def _as_zone(zone: Any) -> datetime.tzinfo | None:
    name = getattr(zone, "zone", None) or zone  # pytz's zones give wrong offsets to the standard library
    if not isinstance(name, str):
        return zone
    return datetime.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)


def _zone_of(dtype: Any) -> Any:
    dtype = getattr(dtype, "value_type", dtype)  # of an Arrow dictionary or of runs
    return getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)


def keys_of(groups: Array, labels: np.ndarray) -> tuple[Key, ...]:
    """The name and zone of each key of a user's `groups`, whose distinct `labels` are known."""
    groups = native(groups)
    library, dtype = library_of(groups), getattr(groups, "dtype", object)
    if library == "polars" and hasattr(dtype, "fields"):
        return tuple(Key(field.name, _as_zone(_zone_of(field.dtype))) for field in groups.dtype.fields)
    zone = _zone_of(groups.type if library == "pyarrow" else dtype)
    if labels.dtype.kind == "M" and library not in ("pandas", "polars", "pyarrow", "xarray"):
        zone = datetime.UTC  # as NumPy's times are in `Fit.groups`, and in a zoned column's `to_numpy`
    example = labels[0] if len(labels) else None
    members = example if isinstance(example, tuple) else (example,)
    name = getattr(groups, "name", None) if len(members) == 1 else None
    names = getattr(groups, "names", None) or [name] * len(members)
    zones = (zone or getattr(member, "tzinfo", None) for member in members)
    return tuple(Key(name, _as_zone(zone)) for name, zone in zip(names, zones, strict=False))


def encode_keys(groups: Array) -> Coded:
    """The codes of a user's `groups`, with its keys."""
    coded = encode(as_column(groups))
    return coded._replace(keys=keys_of(groups, coded.labels))


def is_period(value: Any) -> bool:
    return library_of(value) == "pandas" and type(value).__name__ == "Period"


def category_ranks(column: Any) -> Any:
    """An ordered categorical as each row's place among the categories, NaN if missing. Others pass."""
    column = native(column)
    library = library_of(column)
    if library == "pandas" and hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        arrow = getattr(column, "array", column).__arrow_array__()
        return category_ranks(arrow) if getattr(arrow.type, "ordered", False) else column
    if library == "pandas" and getattr(getattr(column, "dtype", None), "ordered", False):
        codes = getattr(column, "cat", column).codes
        return np.where(codes < 0, np.nan, codes.astype(np.float64))
    if library == "polars" and type(getattr(column, "dtype", None)).__name__ == "Enum":
        return column.to_physical().cast(float).to_numpy()
    if library == "pyarrow" and getattr(getattr(column, "type", None), "ordered", False):
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        return whole.indices.cast("float64").to_numpy(zero_copy_only=False)
    return column


def label_tensor(groups: Array) -> torch.Tensor:
    """Labels that `gives_tensors`, without the wrappers of autograd and torch.func."""
    tensor = groups if isinstance(groups, torch.Tensor) else torch.from_dlpack(groups)
    check_memory(tensor, "groups")
    check_shape(tensor.shape)
    return torch.func.debug_unwrap(tensor).detach()


def decoded(column: Any) -> Any:
    """Arrow's string views or runs, from which it cannot take rows, in a plain type."""
    in_pandas = hasattr(column, "iloc")
    kind = str(getattr(column.dtype, "pyarrow_dtype", "") if in_pandas else getattr(column, "type", ""))
    if not kind.startswith(("string_view", "run_end")):
        return column
    import pyarrow.compute as pc

    arrow = column.array.__arrow_array__() if in_pandas else column
    plain = arrow.cast("large_string") if kind == "string_view" else pc.run_end_decode(arrow)
    return type(column)(type(column.array)(plain), column.index, name=column.name) if in_pandas else plain


def as_column(groups: Array) -> Any:
    """Labels as a 1-D NumPy array where that needs no work, or else as their library's own column."""
    groups = native(groups)
    refuse_lazy(groups, "groups")
    if library_of(groups) == "xarray" and library_of(getattr(groups, "dtype", None)) == "pandas":
        groups = groups.to_series()
    if isinstance(groups, list | tuple | range):
        if len(groups) and isinstance(groups[0], torch.Tensor):
            groups = [torch.as_tensor(label).tolist() for label in groups]
        return _narrowed(groups)
    if gives_tensors(groups):
        groups = on_host(label_tensor(groups))
    library = library_of(groups)
    if library not in ("pandas", "polars", "pyarrow"):
        groups = np.asanyarray(groups)
    check_shape(getattr(groups, "shape", (0,)))
    if library == "pandas" and isinstance(groups.dtype, np.dtype):
        return np.asarray(groups)
    values = plain_values(groups)
    return groups if values is None else values


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) != 1:
        raise ValueError(
            f"groups has shape {tuple(shape)}, but must hold one label for each row: shape (N,). "
            "For several keys, pass a list of tuples, or use fit_frame with by=[...]."
        )


def encode(column: Any) -> Coded:
    """Codes for a result of `as_column`. NaN, NaT, None, NA, null and masked labels are missing."""
    library = library_of(column)
    if library == "pandas":
        arrow_type = str(getattr(column.dtype, "pyarrow_dtype", ""))
        is_text = column.dtype.name in ("str", "string") and column.dtype.storage == "pyarrow"
        if is_text or arrow_type.startswith(("extension", "run_end", "struct")):
            return _encode_arrow(getattr(column, "array", column).__arrow_array__())
        codes, distinct = column.factorize()
        if getattr(distinct.dtype, "tz", None) is not None:
            distinct = distinct.tz_convert(None)
        return _through(codes, encode(np.asarray(distinct)))
    if library == "pyarrow":
        return _encode_arrow(column)
    if library == "polars":
        return _encode_polars(column)
    if column.dtype.names:
        return combined({name: column[name] for name in column.dtype.names})
    if np.ma.is_masked(column):
        return with_gaps(encode(column.compressed()), ~column.mask)
    column = np.asarray(column)
    if column.dtype.kind in "OT":
        return _encode_objects(column.tolist())
    if column.dtype.kind in "biu" and len(column):
        low, high = host_kernels().bounds(column)
        if high - low <= len(column) and high < 2**63 - 1:
            labels = np.arange(low, high + 1).astype(column.dtype.newbyteorder("="))
            return Coded(np.require(column, np.int64, ["C", "A"]), labels, low)
    return _encode_by_hashing(column)


def _through(positions: np.ndarray, dictionary: Coded) -> Coded:
    """The codes of rows that each hold a position in `dictionary`, or -1."""
    return Coded(
        host_kernels().translate(positions, 0, dictionary.codes - dictionary.base), dictionary.labels
    )


def with_gaps(coded: Coded, present: np.ndarray) -> Coded:
    codes = np.full(len(present), -1, np.int64)
    codes[present] = coded.codes - coded.base
    return Coded(codes, coded.labels)


def _examples(coded: Coded) -> np.ndarray:
    """A row of each label, where every label has rows and every row a label."""
    rows = np.empty(len(coded.labels), np.int64)
    rows[coded.codes] = np.arange(len(coded.codes))
    return rows


def _encode_short_text(column: Any) -> Coded | None:
    """Arrow's text, straight from its buffers. UTF-8 sorts as Python's text does."""
    from ..kernels.cpu.text import NULL, packed_text

    if (packed := packed_text(column)) is None:
        return None
    coded = _encode_by_hashing(packed)
    distinct = coded.labels.tolist()
    if distinct[-1:] == [NULL]:
        distinct.pop()
        coded.codes[coded.codes == len(distinct)] = -1
    return Coded(coded.codes, objects(list(map(bytes.decode, distinct))))


def _encode_arrow(column: Any) -> Coded:
    import pyarrow as pa

    column = decoded(column)
    if isinstance(column.type, pa.BaseExtensionType) or pa.types.is_nested(column.type):  # unhashable
        return _encode_objects([tuple(v.values()) if type(v) is dict else v for v in column.to_pylist()])
    if column.null_count == len(column):  # Arrow cannot make an empty dictionary of every type
        return Coded(np.full(len(column), -1), np.empty(0, object))
    if coded := _encode_short_text(column):
        return coded
    parts = host_kernels().map_slices(
        lambda _, rows: column[rows].dictionary_encode(), len(column), _MOST_HASH_TABLES
    )
    wide = pa.dictionary(pa.int32(), parts[0].type.value_type)  # the chunks' union may outgrow their codes
    encoded = pa.concat_arrays(
        [chunk.cast(wide) for part in parts for chunk in getattr(part, "chunks", [part])]
    )
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    return _through(encoded.indices.cast("int64").fill_null(-1).to_numpy(), encode(distinct))


@cache
def _arrow_has_views() -> bool:
    return bool(importlib.util.find_spec("pyarrow")) and hasattr(
        importlib.import_module("pyarrow"), "string_view"
    )


def _encode_polars(column: Any) -> Coded:
    import polars as pl

    if column.dtype == pl.Struct:
        return combined({field.name: field for field in column.struct.unnest()})
    if column.dtype == pl.String and hasattr(pl, "CompatLevel") and _arrow_has_views():
        views = column.to_arrow(compat_level=pl.CompatLevel.newest())  # not a copy
        if coded := _encode_short_text(views):
            return coded
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        # Numbering Polars' hashes is twice as quick as its own search for distinct text.
        hashed = _encode_by_hashing(column.hash().to_numpy())
        distinct = column.gather(_examples(hashed))
        if distinct.gather(hashed.codes).equals(column):  # no two labels share a hash
            text = distinct.cast(pl.String)
            ranks = text.rank("ordinal").cast(pl.Int64).fill_null(0).to_numpy() - 1
            return Coded(ranks[hashed.codes], text.drop_nulls().sort().to_numpy())
    if column.dtype == pl.Int128:
        return _encode_objects(column.to_list())
    if column.null_count():  # NumPy would turn integers into floats
        return with_gaps(encode(column.drop_nulls().to_numpy()), column.is_not_null().to_numpy())
    return encode(column.to_numpy())


def _encode_by_hashing(values: np.ndarray) -> Coded:
    kernels = host_kernels()
    kind, words = values.dtype.kind, max(1, -(-values.itemsize // 8))
    padded = {"U": f"U{2 * words}", "b": "i8"}.get(kind, f"{kind}{8 * words}")
    wide = np.require(values, values.dtype if kind in "Mm" else padded, ["C", "A"])
    codes = np.empty(len(values), np.int64)
    found = kernels.map_slices(
        lambda _, rows: kernels.number_distinct(wide[rows], codes[rows]), len(wide), _MOST_HASH_TABLES
    )
    distinct = np.concatenate(found).astype(values.dtype.newbyteorder("="))
    present = distinct == distinct
    sortable = distinct.view(">u8") if distinct.dtype == "S8" else distinct  # numbers sort far quicker
    labels, places = np.unique(sortable[present], return_inverse=True)
    ranks = with_gaps(Coded(places, labels), present).codes
    tables = np.split(ranks, np.cumsum([len(part) for part in found[:-1]], dtype=np.int64))
    kernels.map_slices(
        lambda k, rows: kernels.translate(codes[rows], 0, tables[k], True), len(wide), len(found)
    )
    return Coded(codes, labels.astype(sortable.dtype).view(distinct.dtype))


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    same = label == label  # pandas' NA gives itself
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def _any_order(label: Any) -> tuple[Any, ...]:
    """A sort key for labels that Python cannot compare: numbers first, then type by type."""
    if isinstance(label, tuple):
        return "tuple", tuple(map(_any_order, label))
    return ("", label) if isinstance(label, Real) else (type(label).__name__, str(label))


def _encode_objects(values: list[Any]) -> Coded:
    first_rows: dict[Any, int] = {}
    try:
        codes = np.fromiter(map(first_rows.setdefault, values, itertools.count()), np.int64, len(values))
    except TypeError as error:
        raise TypeError(
            f"groups must hold one hashable label for each row ({error}). For several keys, use tuples."
        ) from error
    labels = [label for label in first_rows if type(label) is str or not _is_missing(label)]
    try:
        labels.sort()
    except TypeError:
        labels.sort(key=_any_order)
    ranks = np.full(len(values), -1, np.int64)
    ranks[list(map(first_rows.__getitem__, labels))] = np.arange(len(labels))
    return Coded(ranks[codes], _narrowed(labels))


def combined(columns: dict[Hashable, Any]) -> Coded:
    """Several named keys as one, whose labels are tuples. A row that lacks any key has no label."""
    parts = list(map(encode_keys, columns.values()))
    keys = tuple(Key(name, part.keys[0].zone) for name, part in zip(columns, parts, strict=True))
    for number, (key, part) in enumerate(zip(keys, parts, strict=True)):
        if key.is_local and part.labels.dtype.kind == "M":  # as Python's times, they would pass for local
            times = [
                t.replace(tzinfo=datetime.UTC) if hasattr(t, "tzinfo") else t for t in objects(part.labels)
            ]
            parts[number] = part._replace(labels=objects(times))
    return _joint(parts)._replace(keys=keys)


def _joint(keys: Sequence[Coded]) -> Coded:
    present = np.logical_and.reduce([key.codes >= key.base for key in keys])
    if not present.all():
        return with_gaps(_joint([key._replace(codes=key.codes[present]) for key in keys]), present)
    joint, size = np.zeros(len(present), np.int64), 1
    for key in keys:
        if size * len(key.labels) >= 2**63:
            coded = _encode_by_hashing(joint)
            joint, size = coded.codes, len(coded.labels)
        joint *= len(key.labels)
        joint += key.codes - key.base
        size *= len(key.labels)
    if size <= len(joint):
        ranks = (np.bincount(joint, minlength=size) > 0).cumsum()
        coded = Coded(host_kernels().translate(joint, 0, ranks - 1), np.arange(ranks[-1:].sum()))
    else:
        coded = _encode_by_hashing(joint)
    examples = _examples(coded)
    members = [objects(key.labels[key.codes[examples] - key.base]) for key in keys]
    return Coded(coded.codes, np.fromiter(zip(*members, strict=True), object, len(examples)))

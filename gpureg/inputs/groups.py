"""Group labels as row ranges, and looking labels up."""

import datetime
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array, gives_tensors
from .labels import Coded, as_column, check_shape, encode, is_period, objects

_SAMPLED_LABELS = 64
_UNSORTABLE = (torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128)  # on a GPU
_TIMES = (datetime.date, np.datetime64)


class Grouping(NamedTuple):
    labels: Array  # (G,) sorted: a tensor if the user's were, else a NumPy array
    offsets: Tensor  # (G + 1,) int64 positions
    index: Tensor | None  # type: ignore[assignment]  # the row at each position; None if that is itself

    def to(self, device: torch.device) -> "Grouping":
        return Grouping(
            self.labels, self.offsets.to(device), None if self.index is None else self.index.to(device)
        )

    def first_rows(self) -> Tensor:
        return self.offsets[:-1] if self.index is None else self.index[self.offsets[:-1]]


def group_rows(groups: Array, n_rows: int, device: torch.device) -> Grouping:
    """Order the rows by label, keeping their order within a group. Rows with no label are left out."""
    if isinstance(groups, Grouping):
        return groups.to(device)
    if isinstance(groups, Coded):
        return _group_codes(groups).to(device)
    if not gives_tensors(groups):
        column = as_column(groups)
        check_length(len(column), n_rows)
        return _group_on_host(column).to(device)
    tensor = groups.detach() if isinstance(groups, Tensor) else torch.from_dlpack(groups)
    check_shape(tensor.shape)
    check_length(len(tensor), n_rows)
    if device.type == "cuda" and n_rows and tensor.dtype not in _UNSORTABLE:
        grouping = group_with_torch(tensor.to(device))
    else:
        grouping = _group_on_host(as_column(tensor)).to(device)
    labels = torch.as_tensor(grouping.labels, dtype=tensor.dtype, device=tensor.device)
    return grouping._replace(labels=labels)


def check_length(n_labels: int, n_rows: int) -> None:
    if n_labels != n_rows:
        raise ValueError(
            f"groups has shape ({n_labels},), but X has {n_rows} rows. Pass one label for each row, "
            "or the groups' boundaries as offsets=."
        )


def _sorted_runs(values: np.ndarray) -> np.ndarray | None:
    """The first row of each group, if `values` are in order and none is missing."""
    from ..kernels.cpu.labels import run_starts

    sample = values[:: len(values) // _SAMPLED_LABELS + 1]
    if not ((sample[1:] >= sample[:-1]).all() and (sample == sample).all()):
        return None
    starts = run_starts(values)
    heads = values[starts]
    return starts if (heads[1:] > heads[:-1]).all() else None


def _group_on_host(column: Any) -> Grouping:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufMmSU" and not np.ma.is_masked(column):
        starts = _sorted_runs(np.asarray(column))
        if starts is not None:
            labels = np.asarray(column[starts], column.dtype.newbyteorder("="))
            return Grouping(labels, torch.from_numpy(np.append(starts, len(column))), None)
    return _group_codes(encode(column))


def _group_codes(coded: Coded) -> Grouping:
    """The grouping of coded labels, on the CPU."""
    from ..kernels.cpu.labels import counting_sort

    codes, labels, base = coded
    starts = _sorted_runs(codes) if (codes[:1] >= base).all() else None
    if starts is not None:
        return Grouping(labels[codes[starts] - base], torch.from_numpy(np.append(starts, len(codes))), None)
    index, counts = counting_sort(codes, base, len(labels))
    used = np.flatnonzero(counts)
    offsets = np.append(0, counts[used].cumsum())
    return Grouping(labels[used], torch.from_numpy(offsets), torch.from_numpy(index))


def group_with_torch(labels: Tensor) -> Grouping:
    """The grouping of one or more labels, on their own device."""
    index, keys = None, labels
    if not ((labels[1:] >= labels[:-1]).all() & (labels[0] == labels[0])):
        if labels.is_floating_point():
            keys, index = (labels + 0.0).sort(stable=True)  # one zero, whatever its sign
            present = ~keys.isnan()
            keys, index = keys[present], index[present]
        else:
            if labels.dtype == torch.int64:  # a radix sort takes a pass for each byte
                low, high = torch.stack(labels.aminmax()).tolist()
                keys = (labels - low).int() if high - low < 2**31 else labels
            keys, index = keys.sort(stable=True)
    edges = keys.new_ones(len(keys) + 1, dtype=torch.bool)
    torch.ne(keys[1:], keys[:-1], out=edges[1:-1])
    grouping = Grouping(None, edges.nonzero()[:, 0].contiguous(), index)
    return grouping._replace(labels=labels[grouping.first_rows()])


def unite(parts: Sequence[Array], device: torch.device) -> tuple[Array, Tensor]:
    """The sorted union of sets of labels, and the place in it of each of their labels in turn."""
    joined = joined_labels(parts)
    labels, offsets, index = group_rows(joined, len(joined), device)
    places = torch.repeat_interleave(offsets.diff(), output_size=len(joined))
    return labels, places if index is None else torch.empty_like(places).index_copy_(0, index, places)


def joined_labels(parts: Sequence[Array]) -> Array:
    """Arrays of labels end to end, in a type that changes none of them."""
    if all(isinstance(part, Tensor) and part.dtype == parts[0].dtype for part in parts):
        return torch.cat([part.to(parts[0].device) for part in parts])
    arrays = [as_column(part) for part in parts if len(part)] or [as_column(parts[0])]
    alike = len({array.dtype.kind for array in arrays}) == 1
    return np.concatenate(arrays if alike else [objects(array) for array in arrays])


def find_groups(known: Array, wanted: Array) -> Tensor:
    """The position in `known` (in any order) of each of `wanted`, or -1, as an int64 tensor on the CPU."""
    if isinstance(wanted, Coded):
        found = np.append(find_groups(known, wanted.labels).numpy(), -1)
        return torch.from_numpy(found[wanted.codes - wanted.base])
    known, wanted = as_column(known), as_column(wanted)
    if not len(known):
        return torch.from_numpy(np.full(len(wanted), -1, np.int64))
    if not isinstance(wanted, np.ndarray) or np.ma.is_masked(wanted) or wanted.dtype.names:
        return find_groups(known, encode(wanted))
    if known.dtype.kind == "M" and wanted.dtype.kind != "M":
        wanted = np.array([_as_time(label) for label in wanted.tolist()], "M8")
    kinds = {known.dtype.kind, wanted.dtype.kind}
    if kinds <= set("biuf") or (len(kinds) == 1 and kinds <= set("MmSU")):
        return torch.from_numpy(_search(known, wanted))
    return torch.from_numpy(_look_up(objects(known).tolist(), objects(wanted).tolist()))


def position_of(known: Array, label: Any) -> int:
    """The position of one label. Keys may come as a list, and a single key as a tuple of one."""
    label = tuple(label) if isinstance(label, list) else label
    position = int(find_groups(known, label[None] if isinstance(label, Tensor) else [label])[0])
    if position >= 0:
        return position
    if isinstance(label, tuple) and len(label) == 1:
        return position_of(known, label[0])
    raise KeyError(f"No group has the label {label!r}. fit.groups lists them.")


def _search(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        cast = wanted.astype(known.dtype)
        # 0.1 names a float32 label too; any other change in the cast means a label that is not there.
        rounds = known.dtype.kind == wanted.dtype.kind == "f"
        intact = rounds or (cast == wanted) & (cast.astype(wanted.dtype) == wanted)
    order = known.argsort(kind="stable")
    places = order[known[order].searchsorted(cast).clip(max=len(known) - 1)]
    return np.where(intact & (known[places] == cast), places, -1)


def _look_up(known: list[Any], wanted: list[Any]) -> np.ndarray:
    positions = dict(zip(known, itertools.count()))
    found = np.fromiter(map(positions.get, wanted, itertools.repeat(-1)), np.int64, len(wanted))
    missed = np.flatnonzero(found < 0)
    example = known[0]
    members = example if isinstance(example, tuple) else (example,)
    if len(missed) and any(isinstance(member, _TIMES) or is_period(member) for member in members):
        positions = {_respelled(label, example): place for place, label in enumerate(known)}
        found[missed] = [positions.get(_respelled(wanted[place], example), -1) for place in missed]
    return found


def _respelled(label: Any, example: Any) -> Any:
    """`label` with one spelling for each instant, wherever `example` has a time."""
    if isinstance(example, tuple) and isinstance(label, tuple) and len(label) == len(example):
        return tuple(map(_respelled, label, example))
    if is_period(example):
        return str(label)
    if not isinstance(example, _TIMES) or np.isnat(time := _as_time(label)):
        return label
    return np.datetime_as_string(time, "ns")


def _as_time(label: Any) -> np.datetime64:
    """A date, a time or their text as NumPy's, in UTC if it has a zone. Anything else is NaT."""
    if hasattr(label, "to_datetime64"):  # pandas' times, which keep nanoseconds
        return label.to_datetime64()
    try:
        if isinstance(label, str) and (label.endswith("Z") or {"+", "-"} & set(label[10:])):
            label = datetime.datetime.fromisoformat(label)
        if isinstance(label, datetime.datetime) and label.tzinfo is not None:
            label = label.astimezone(datetime.UTC).replace(tzinfo=None)
        return np.datetime64(label if isinstance(label, (str, *_TIMES)) else "NaT")
    except ValueError:
        return np.datetime64("NaT")

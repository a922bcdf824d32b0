"""Group labels as row ranges."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array, gives_tensors
from ..core.columns import host_kernels
from ..kernels.rows import Rows
from .labels import Coded, Key, as_column, encode, keys_of, label_tensor, objects

_SAMPLED_LABELS = 64
_UNSORTABLE = (torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128)  # on a GPU
_READABLE = {torch.bool: torch.uint8, torch.float16: torch.float32, torch.bfloat16: torch.float32}


class Grouping(NamedTuple):
    labels: Array  # (G,) sorted: a tensor if the user's were, else a NumPy array
    offsets: Tensor  # (G + 1,) int64 positions
    index: Tensor | None  # type: ignore[assignment]  # the row at each position; None if that is itself
    longest: int  # the most rows in a group
    keys: tuple[Key, ...] = ()

    def to(self, device: torch.device) -> "Grouping":
        index = None if self.index is None else self.index.to(device)
        return self._replace(offsets=self.offsets.to(device), index=index)

    def applied_to(self, table: Rows) -> Rows:
        """The rows of a table, with an item for each group."""
        starts, stops = self.offsets[:-1], self.offsets[1:]
        return table._replace(longest=self.longest, starts=starts, stops=stops, index=self.index)

    def first_rows(self) -> np.ndarray:
        """Of a grouping on the host."""
        starts = self.offsets.numpy()[:-1]
        return starts if self.index is None else self.index.numpy()[starts]


def group_rows(groups: Array, n_rows: int, device: torch.device) -> Grouping:
    """Order the rows by label, keeping their order within a group. Rows with no label are left out."""
    if isinstance(groups, Grouping):
        return groups.to(device)
    if isinstance(groups, Coded):
        return _group_codes(groups)._replace(keys=groups.keys).to(device)
    if not gives_tensors(groups):
        column = as_column(groups)
        check_length(len(column), n_rows)
        grouping = _group_on_host(column)
        return grouping._replace(keys=keys_of(groups, grouping.labels)).to(device)
    with torch._C._DisableFuncTorch():  # its tensors have no memory, and labels have no gradient
        tensor = label_tensor(groups)
        check_length(len(tensor), n_rows)
        on_gpu = device.type == "cuda" or (tensor.device == device and not tensor.is_cpu)
        if on_gpu and n_rows and tensor.dtype not in _UNSORTABLE:
            grouping = group_on_gpu(tensor.to(device))
        else:
            grouping = _group_on_host(as_column(tensor)).to(device)
        return grouping._replace(labels=torch.as_tensor(grouping.labels).to(tensor.device, tensor.dtype))


def check_length(n_labels: int, n_rows: int) -> None:
    if n_labels != n_rows:
        raise ValueError(
            f"groups has shape ({n_labels},), but X has {n_rows} rows. Pass one label for each row, "
            "or the groups' boundaries as offsets=."
        )


def _sorted_runs(values: np.ndarray) -> np.ndarray | None:
    """The first row of each group, if `values` are in order and none is missing."""
    sample = values[:: len(values) // _SAMPLED_LABELS + 1]
    if not ((sample[1:] >= sample[:-1]).all() and (sample == sample).all()):
        return None
    starts = host_kernels().run_starts(values)
    heads = values[starts]
    return starts if (heads[1:] > heads[:-1]).all() else None


def _grouping(labels: np.ndarray, offsets: np.ndarray, index: np.ndarray | None = None) -> Grouping:
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    return Grouping(
        labels, torch.from_numpy(offsets), None if index is None else torch.from_numpy(index), longest
    )


def _group_on_host(column: Any) -> Grouping:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufMmSU" and not np.ma.is_masked(column):
        starts = _sorted_runs(np.asarray(column))
        if starts is not None:
            labels = np.asarray(column[starts], column.dtype.newbyteorder("="))
            return _grouping(labels, np.append(starts, len(column)))
    return _group_codes(encode(column))


def _group_codes(coded: Coded) -> Grouping:
    """The grouping of coded labels, on the CPU."""
    codes, labels, base = coded.codes, coded.labels, coded.base
    starts = _sorted_runs(codes) if (codes[:1] >= base).all() else None
    if starts is not None:
        return _grouping(labels[codes[starts] - base], np.append(starts, len(codes)))
    index, counts = host_kernels().counting_sort(codes, base, len(labels))
    used = np.flatnonzero(counts)
    return _grouping(labels[used], np.append(0, counts[used].cumsum()), index)


def group_on_gpu(labels: Tensor) -> Grouping:
    """The grouping of one or more labels on their own device, which waits once, or twice if it must sort."""
    from ..kernels.cuda.labels import runs, survey

    readable = labels.to(_READABLE.get(labels.dtype, labels.dtype))
    keys, index, found = readable, None, survey(readable)
    if not found.is_sorted:
        if keys.is_floating_point():
            keys = keys + 0.0  # one zero, whatever its sign
        elif keys.dtype == torch.int64 and found.high - found.low < 2**31:  # a radix sort takes a pass a byte
            keys = torch.sub(keys, found.low, out=keys.new_empty(len(keys), dtype=torch.int32))
        keys, index = keys.sort(stable=True)
        found = survey(keys)
    distinct, offsets = runs(keys, found, readable, index)
    index = None if index is None else index[found.first : found.last]
    return Grouping(distinct.to(labels.dtype), offsets, index, found.longest)


def group_of_each_row(stops: Tensor, index: Tensor | None, n_rows: int) -> Tensor:
    """(n_rows,), for groups that follow each other. A row in none gets the number of groups."""
    positions = torch.arange(n_rows if index is None else index.shape[0], device=stops.device)
    groups = torch.searchsorted(stops, positions, right=True)
    return groups if index is None else groups.new_full((n_rows,), stops.shape[0]).scatter(0, index, groups)


def joined_labels(parts: Sequence[Array]) -> Array:
    """Arrays of labels end to end, in a type that changes none of them."""
    if all(isinstance(part, Tensor) and part.dtype == parts[0].dtype for part in parts):
        return torch.cat([part.to(parts[0].device) for part in parts])
    arrays = [as_column(part) for part in parts if len(part)] or [as_column(parts[0])]
    alike = len({array.dtype.kind for array in arrays}) == 1
    if alike and arrays[0].dtype.kind in "Mm":  # the finest unit may not reach the earliest time
        finest = np.result_type(*arrays)
        alike = all((array.astype(finest).astype(array.dtype) == array).all() for array in arrays)
    return np.concatenate(arrays if alike else [objects(array) for array in arrays])

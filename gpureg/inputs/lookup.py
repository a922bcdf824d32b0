"""Finding labels among a fit's groups, whatever their spelling, time zone or order of keys."""

import datetime
import itertools
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.arrays import Array
from ..core.columns import host_kernels
from ..core.tracing import untraced
from .groups import check_length
from .labels import Coded, Key, as_column, encode, encode_keys, is_period, label_tensor, objects

_TIMES = (datetime.date, np.datetime64)
_KINDS: dict[str, Any] = {
    "times": _TIMES,
    "durations": (datetime.timedelta, np.timedelta64),
    "numbers": (Number, np.bool_),
    "text": str,
    "bytes": bytes,
}


def match_groups(known: Array, keys: Sequence[Key], wanted: Array, name: str = "groups") -> Tensor:
    """`find_groups` for a user's labels, which must be of the kind of the `known` ones with their `keys`."""
    coded = wanted if isinstance(wanted, Coded) else encode_keys(wanted)
    labels = _translated(coded, keys)
    found = find_groups(known, labels).numpy()
    if not (found >= 0).any() and (clash := kinds_clash(known, labels)):
        raise TypeError(
            f"The fit's keys are {clash[0]}, but the labels in {name} are {clash[1]}, so none can match. "
            "Convert them to the type that was fitted."
        )
    return _for_rows(coded, found)


def _for_rows(coded: Coded, found: np.ndarray) -> Tensor:
    return torch.from_numpy(host_kernels().translate(coded.codes, coded.base, found))


@untraced
def owners_of(known: Array, keys: Sequence[Key], wanted: Array, n_rows: int, device: torch.device) -> Tensor:
    """`match_groups` for the labels of a table's rows, on `device`. Tensors of one type stay on their GPU."""
    alike = isinstance(known, Tensor) and isinstance(wanted, Tensor) and known.dtype == wanted.dtype
    if alike and not wanted.is_cpu and len(known) and known.is_signed() and not known.is_complex():
        wanted, (ranked, order) = label_tensor(wanted).to(device).contiguous(), known.to(device).sort()
        places = torch.searchsorted(ranked[:-1], wanted)
        found = order[places].masked_fill_(ranked[places] != wanted, -1)
    else:
        found = match_groups(known, keys, wanted).to(device)
    check_length(len(found), n_rows)
    return found


def position_of(known: Array, keys: Sequence[Key], label: Any) -> int:
    """The position of one label. Keys may come as a list, and a single key as a tuple of one."""
    label = tuple(label) if isinstance(label, list) else label
    coded = encode_keys(label[None] if isinstance(label, Tensor) else [label])
    found = find_groups(known, _translated(coded, keys))  # empty for a missing label, such as NaN
    if len(found) and found[0] >= 0:
        return int(found[0])
    if isinstance(label, tuple) and len(label) == 1:
        return position_of(known, keys, label[0])
    clash = kinds_clash(known, coded.labels)
    types = f" The fit's keys are {clash[0]}, not {clash[1]}." if clash else ""
    raise KeyError(f"No group has the label {label!r}.{types} fit.groups lists them.")


def _kind(label: Any) -> tuple[str, ...]:
    """A word for each key of a label."""
    if isinstance(label, tuple):
        return tuple(word for member in label for word in _kind(member))
    return (next((word for word, kind in _KINDS.items() if isinstance(label, kind)), type(label).__name__),)


def _is_like(label: Any, example: Any) -> bool:
    if isinstance(label, tuple) and isinstance(example, tuple):
        return len(label) == len(example) and all(map(_is_like, label, example))
    if isinstance(label, str) and (is_period(example) or isinstance(example, _TIMES)):
        return is_period(example) or not np.isnat(as_time(label))
    return _kind(label) == _kind(example)


def _examples(labels: Array) -> list[Any]:
    """One label of each kind."""
    column = as_column(labels)
    some = column if column.dtype == object else objects(column[:1])
    return list(
        {tuple(map(type, label)) if type(label) is tuple else type(label): label for label in some}.values()
    )


def kinds_clash(known: Array, wanted: Array) -> tuple[str, str] | None:
    """The kinds of two sets of labels, if no label of one could be in the other."""
    ours, theirs = _examples(known), _examples(wanted)
    if not (ours and theirs) or any(_is_like(label, example) for label in theirs for example in ours):
        return None

    def described(label: Any) -> str:
        types = [type(member).__name__ for member in (label if isinstance(label, tuple) else [label])]
        return f"{' and '.join(_kind(label))} ({', '.join(types)}, such as {label!r})"

    return described(ours[0]), described(theirs[0])


def _translated(wanted: Coded, keys: Sequence[Key]) -> np.ndarray:
    """The labels with their keys in the order of `keys`, and times without a zone read in those keys' own."""
    labels, own, names = wanted.labels, list(wanted.keys), [key.name for key in keys]
    own_names = [key.name for key in own]
    if own_names != names and len(set(names)) == len(names) == len(own) > 1 and set(own_names) == set(names):
        order = [own_names.index(name) for name in names]
        labels, own = objects([tuple(label[k] for k in order) for label in labels]), [own[k] for k in order]
    if not any(key.is_local for key in keys) or (labels.dtype.kind == "M" and own[0].zone is not None):
        return labels

    # A column in UTC may have lost its zone on the way into tuples.
    zones = [
        given if given.zone and not given.is_local else key for key, given in zip(keys, own, strict=False)
    ]

    def zoned(label: Any) -> Any:
        if not isinstance(label, tuple):
            return _in_zone(label, keys[0])
        return tuple(map(_in_zone, label, zones)) if len(label) == len(zones) else label

    return objects([zoned(label) for label in objects(labels)])


def _in_zone(label: Any, key: Key) -> Any:
    """A time without a zone as the instant when the key's clocks show it. NumPy's are instants already."""
    has_zone = getattr(label, "tzinfo", None) is not None or (isinstance(label, str) and _has_offset(label))
    if not key.is_local or has_zone or isinstance(label, np.datetime64) or np.isnat(time := as_time(label)):
        return label
    clock = time.astype("M8[us]").item()
    first, second = (clock.replace(tzinfo=key.zone, fold=fold).utcoffset() for fold in (0, 1))
    if first != second:
        raise ValueError(
            f"The clocks of {key.zone} show {clock} {'twice' if first > second else 'at no time'}. "
            f"Pass the time with its offset, as in '{clock.replace(tzinfo=key.zone).isoformat()}'."
        )
    return time - np.timedelta64(first)


def find_groups(known: Array, wanted: Array) -> Tensor:
    """The position in `known` (in any order) of each of `wanted`, or -1, as an int64 tensor on the CPU."""
    known, wanted = as_column(known), as_column(wanted)
    if not len(known):
        return torch.from_numpy(np.full(len(wanted), -1, np.int64))
    if not isinstance(wanted, np.ndarray) or np.ma.is_masked(wanted) or wanted.dtype.names:
        coded = encode(wanted)
        return _for_rows(coded, find_groups(known, coded.labels).numpy())
    if known.dtype.kind == "M" and wanted.dtype.kind != "M":
        wanted = np.array([as_time(label) for label in wanted.tolist()], "M8")
    kinds = {known.dtype.kind, wanted.dtype.kind}
    if kinds <= set("biuf") or (len(kinds) == 1 and kinds <= set("MmSU")):
        return torch.from_numpy(_search(known, wanted))
    return torch.from_numpy(_look_up(objects(known).tolist(), objects(wanted).tolist()))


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
    if not isinstance(example, _TIMES) or np.isnat(time := as_time(label)):
        return label
    return np.datetime_as_string(time, "ns")


def _has_offset(text: str) -> bool:
    return text.endswith("Z") or "+" in text[10:] or "-" in text[10:]


def as_time(label: Any) -> np.datetime64:
    """A date, a time or their text as NumPy's, in UTC if it has a zone. Anything else is NaT."""
    if hasattr(label, "to_datetime64"):  # pandas' times, which keep nanoseconds
        return label.to_datetime64()
    try:
        if isinstance(label, str) and _has_offset(label):
            label = datetime.datetime.fromisoformat(label)
        if isinstance(label, datetime.datetime) and label.tzinfo is not None:
            label = label.astimezone(datetime.UTC).replace(tzinfo=None)
        return np.datetime64(label if isinstance(label, (str, *_TIMES)) else "NaT")
    except ValueError:
        return np.datetime64("NaT")

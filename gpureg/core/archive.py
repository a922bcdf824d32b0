"""The stored file: a zip of one JSON header and numbered NumPy arrays, written whole or not at all."""

import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

VERSION = 1
_FORMAT, _HEADER = "gpureg", "header.json"

FilePath = str | os.PathLike[str]
Loaded = TypeVar("Loaded")


class NewerFile(Exception):
    """A file holds something that only a later version can have written."""


@contextmanager
def _replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only if the block ends well."""
    target = Path(os.path.realpath(path))  # a link goes on pointing at it
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)!r} is a folder or a device. Pass the path of a file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to save in. Create it first.")
    temporary = target.with_name(f".gpureg-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # there may be no old file, or no modes on this file system
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def write_archive(path: FilePath, nodes: list[Any], arrays: Sequence[np.ndarray]) -> None:
    header = {"format": _FORMAT, "version": VERSION, "nodes": nodes}
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has no time of day, so the same fit gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, separators=(",", ":")))
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _array(archive: zipfile.ZipFile, number: int) -> np.ndarray:
    with archive.open(f"{number}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # zipfile compares checksums only at a member's end
            raise ValueError(f"array {number} is longer than its shape")
    return array


def _nodes(archive: zipfile.ZipFile) -> list[Any]:
    header = json.loads(archive.read(_HEADER))
    if header["format"] != _FORMAT or header["version"] < 1:
        raise ValueError("its header is not gpureg's")
    if header["version"] > VERSION:
        raise NewerFile(f"has format version {header['version']}, and this gpureg reads up to {VERSION}")
    return header["nodes"]


def read_archive(path: FilePath, build: Callable[[list[Any], Callable[[int], np.ndarray]], Loaded]) -> Loaded:
    """`build` of a file's nodes and a reader of its arrays. Whatever it cannot build is a ValueError."""
    name = os.fspath(path)
    with open(name, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return build(_nodes(archive), lambda number: _array(archive, number))
        except NewerFile as error:
            raise ValueError(f"{name!r} {error}. A newer gpureg saved it: upgrade to load it.") from None
        except (ImportError, MemoryError):  # which are no fault of the file
            raise
        except Exception as error:  # each parser has its own errors, and zipfile alone has six
            raise ValueError(
                f"{name!r} is damaged, or is not a file that gpureg saved ({type(error).__name__}: {error}). "
                "Pass a whole file from Fit.save or Moments.save."
            ) from error

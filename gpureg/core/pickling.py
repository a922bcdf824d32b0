"""Pickles that hold their tensors' values, whichever pickler makes them."""

import pickle
from typing import Any


class PickledByValue:
    """In `multiprocessing`, torch would send each tensor as a file descriptor to shared memory.

    A few hundred results would use up the descriptors, and one whose worker had ended would not load.
    """

    def _pickled_state(self) -> dict[str, Any]:
        return self.__dict__

    def __getstate__(self) -> bytes:
        return pickle.dumps(self._pickled_state())

    def __setstate__(self, state: bytes) -> None:
        self.__dict__.update(pickle.loads(state))

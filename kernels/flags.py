"""Words of host memory in which kernels note that some item needs more work. Looking takes no launch."""

import threading

import torch


class Flag:
    """A GPU writes to the host slowly, so a kernel sets `word` only while `gate` lacks the `ticket`."""

    def __init__(self, device: torch.device) -> None:
        words = torch.zeros(6, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.word, self.stage_words = words[:1], words[4:]  # for repair, and for `StageJob.flags`
        self.gate, self.ticket = torch.zeros(1, dtype=torch.int32, device=device), 3
        self.addresses, self._value = (self.word.data_ptr(), self.gate.data_ptr()), words.numpy()

    def take(self) -> bool:
        """Whether some item needs repair, which clears the word. The kernels must have ended."""
        if not self._value[0]:
            return False
        self.ticket = self.ticket % (1 << 30) + 2  # odd and above 1, so that Triton compiles nothing anew
        self._value[0] = 0
        return True

    def take_stages(self) -> list[int]:
        raised, self._value[4:] = self._value[4:].tolist(), 0
        return raised

    def set(self) -> None:
        self._value[0] = 1


class _Flags(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Flag] = {}


_flags = _Flags()


def flag_of(device: torch.device) -> Flag:
    """The calling thread's. One that is left set only costs a later call a look at its statuses."""
    flag = _flags.by_device.get(device)
    if flag is None:
        flag = _flags.by_device[device] = Flag(device)
    return flag

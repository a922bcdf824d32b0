"""A job, its contenders, and how each is checked and made ready for timing."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import gpureg

CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
ON_GPU = DEVICE.type == "cuda"
OURS, FLOOR = "gpureg", "floor"

# The largest error allowed, over the larger of 1 and the problem's largest true value. Peers sum in the
# data's own type, so they get more room.
_OUR_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
_PEER_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-7}


class Contender(NamedTuple):
    name: str
    run: Callable[[], Any]
    check: Callable[[Any], None] | None  # raises if `run`'s result is wrong; None if it gives no answer
    counted: bool = True  # whether it can be the best peer
    needs: str = ""  # optional packages, with spaces between
    scale: float = 1.0  # the whole job over the part that `run` does
    slow: bool = False  # to compile or to run: left out of the sweep and of quick runs

    def obstacle(self) -> str | None:
        """Why it cannot run here, or None if it can."""
        for package in self.needs.split():
            if importlib.util.find_spec(package) is None:
                return f"{package} is not installed"
        if self.needs == "jax" and ON_GPU and importlib.import_module("jax").default_backend() != "gpu":
            return "this build of JAX does not use the GPU"
        return None

    def call(self) -> Any:
        result = self.run()
        if ON_GPU:
            torch.cuda.synchronize()
        return result

    def warm_up(self, seconds: float) -> int:
        """Compile, check the answer, and return how many calls to time: about `seconds` of them."""
        result = self.call()
        if self.check:
            self.check(result)
        del result
        _wait_until_idle()
        # The contender's own threads fell asleep too, and take a few calls to spread over the cores again.
        calls, start = 0, time.perf_counter()
        while not calls or time.perf_counter() - start < seconds / 2:
            self.call()
            calls += 1
        each = (time.perf_counter() - start) / calls
        return 1 if each > 3 * seconds else max(3, min(1000, int(seconds / each)))


def _wait_until_idle() -> None:
    """OpenMP and BLAS threads spin after a call, and would take a core from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def as_float64(values: Any) -> Tensor:
    return (values.detach() if isinstance(values, Tensor) else torch.tensor(np.array(values))).to(
        CPU, torch.float64
    )


def with_ones(X: Tensor) -> Tensor:
    return torch.cat([X.new_ones(*X.shape[:-1], 1), X], -1)


def assert_right(found: Any, truth: Tensor, tolerance: float) -> None:
    """Both have one row a problem, and must be NaN in the same places."""
    size = truth.nan_to_num().abs().amax(-1, keepdim=True).clamp(min=1)
    torch.testing.assert_close(as_float64(found) / size, truth / size, rtol=0, atol=tolerance, equal_nan=True)


@dataclass(kw_only=True)
class Job:
    """Work for several contenders. Data is made, and converted for each, before the timing."""

    dtype: torch.dtype = torch.float32
    device: torch.device = DEVICE

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """What any method must read."""
        raise NotImplementedError

    def candidates(self) -> np.ndarray:
        """The numbers of the problems that have a definite answer."""
        raise NotImplementedError

    def problem(self, number: int) -> tuple[Tensor, Tensor]:
        """The X (n, d) and y (n,) of one problem."""
        raise NotImplementedError

    def fit(self) -> gpureg.Fit:
        raise NotImplementedError

    def peers(self) -> Iterator[Contender]:
        raise NotImplementedError

    def answer(self, design: Tensor, y: Tensor) -> Tensor:
        """The true answer of one problem, in float64."""
        columns = design.numpy().T
        return torch.from_numpy(np.linalg.solve(columns @ columns.T, columns @ y.numpy()))

    @cached_property
    def sample(self) -> np.ndarray:
        """The problems that are checked: the first two, the last, and as many at random as are cheap."""
        numbers = self.candidates()
        X = self.problem(numbers[-1])[0]
        chosen = np.random.default_rng(0).choice(numbers, min(30, 500_000 // X.numel()))
        return np.unique([*numbers[:2], numbers[-1], *chosen])

    @cached_property
    def _truths(self) -> dict[bool, Tensor]:
        return {}

    def truth(self, intercept: bool) -> Tensor:
        if intercept not in self._truths:
            answers = []
            for number in self.sample:
                X, y = map(as_float64, self.problem(number))
                used = ~(y + X.sum(1)).isnan()
                X, y = (X, y) if used.all() else (X[used], y[used])
                answers.append(self.answer(with_ones(X) if intercept else X, y))
            self._truths[intercept] = torch.stack(answers)
        return self._truths[intercept]

    def read(self, result: Any) -> Any:
        """The sample's rows of a contender's result."""
        return result[self.sample]

    def ours(self, run: Callable[[], Any] | None = None, name: str = OURS, tolerance: float = 0) -> Contender:
        """A contender that calls gpureg: by default, `fit().params`."""

        def check(result: Any) -> None:
            assert_right(self.read(result), self.truth(True), tolerance or _OUR_TOLERANCE[self.dtype])

        return Contender(name, run or (lambda: self.fit().params), check)

    def peer(
        self,
        name: str,
        run: Callable[[], Any],
        *,
        intercept: bool = True,
        read: Callable[[Any], Any] | None = None,
        **fields: Any,
    ) -> Contender:
        """A peer with a `scale` fits only the first problems, and is checked on the sample's first two."""

        def check(result: Any) -> None:
            truth = self.truth(intercept)[: 2 if "scale" in fields else None]
            assert_right((read or self.read)(result), truth, _PEER_TOLERANCE[self.dtype])

        return Contender(name, run, check, **fields)

    def floor(self, passes: int = 1) -> Contender:
        return Contender(FLOOR, lambda: [part.sum() for part in self.inputs], None, False, scale=passes)

    def contenders(self) -> list[Contender]:
        return [self.ours(), *self.peers(), self.floor()]

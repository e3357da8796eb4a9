"""Choosing a hot path's variant: each runs briefly against the stock one, and the fastest that agrees is remembered."""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from fastvideo_core.files.cache import Cache
from fastvideo_core.keys import key_of
from fastvideo_core.models.devices import device_name, raise_compile_errors, relative_error, release_memory
from fastvideo_core.models.variants import RACE, STOCK, VARIANTS, RaceResult, VariantResult
from fastvideo_core.version import package_version

log = logging.getLogger(__name__)

Trial = Callable[[], Sequence[Tensor]]  # runs one variant on the race's input

_REPAID_SECONDS = 300  # of a worker's time in the path. A race that compiles takes about a minute
_NOMINAL_FLOPS = {"cuda": 2e14, "cpu": 1e11}
_ROUNDS = 3
_MARGIN = 1.03  # by which a variant must beat those listed before it, which are simpler
_ROUNDINGS = 3  # two results that each round as stock does lie 1.4 times its rounding apart, and that figure varies
_LEAST_ROUNDING = 1e-5  # float32's, after many layers


@dataclass(frozen=True)
class RaceCandidates:
    """The variants in a race, and how far stock's own result lies from a more exact one."""

    trials: Mapping[str, Trial]  # with stock first
    rounding: float


class Racer:
    """Chooses the variants of one worker or run, and keeps what it chose."""

    def __init__(self, overrides: Sequence[str], cache: Cache, device: torch.device) -> None:
        """`overrides` are the values of --variants."""
        self._overrides = overrides
        self._cache = cache
        self.device = device
        self.chosen: dict[str, str] = {}
        self.races: list[RaceResult] = []

    def pinned(self, path: str) -> str | None:
        """Name the variant that the user asked for, if any."""
        pins = dict(each.split("=") for each in self._overrides if "=" in each)
        return pins.get(path, STOCK if STOCK in self._overrides else None)

    def choose(
        self,
        path: str,
        model: Any,
        shape: Sequence[int],
        flops: float,
        contestants: Callable[[], RaceCandidates],
        default: str = STOCK,
        suited: Sequence[str] | None = None,
    ) -> str:
        """Name the variant of a path to use: the pinned one, the winner of a race, or else `default`.

        `model` is all else that the speeds depend on, and `flops` is what this worker's job spends in the path.
        `suited` are the variants that can run here, if not all.
        """
        chosen = self.pinned(path)
        suited = suited or VARIANTS[path]
        if chosen and chosen not in suited:
            log.warning("%s=%s cannot run here, so it is not used. These can: %s.", path, chosen, ", ".join(suited))
            chosen = default
        if not chosen and len(suited) > 1:
            chosen = self._winner(path, [model, suited], list(shape), flops, contestants)
        self.chosen[path] = chosen or default
        return self.chosen[path]

    def _winner(
        self, path: str, model: Any, shape: list[int], flops: float, contestants: Callable[[], RaceCandidates]
    ) -> str | None:
        is_asked = RACE in self._overrides
        is_repaid = is_asked or flops / _NOMINAL_FLOPS[self.device.type] > _REPAID_SECONDS
        if not is_repaid:
            return None
        key = "race:" + key_of(path, model, shape, _machine(self.device))
        with self._node_lock(key):
            stored = None if is_asked else self._cache.get(key)
            if not stored:
                log.warning(
                    "The variants of %s race on this %s, and the winner is remembered.", path, device_name(self.device)
                )
                try:
                    stored = self._race(path, shape, contestants(), key).model_dump()
                    self._cache.remember({key: stored})
                except (RuntimeError, MemoryError) as error:  # as when its fp32 copy does not fit. The job still may
                    log.warning("The race of %s could not be held (%s).", path, _first_line(error))
                release_memory()
        if not stored:
            return None
        self.races.append(RaceResult.model_validate(stored))
        return self.races[-1].chosen

    @contextmanager
    def _node_lock(self, key: str) -> Iterator[None]:
        """Make a node's other workers wait for the first one's result, so that they do not disturb its timing."""
        lock = FileLock(self._cache.root / "races" / f"{key.partition(':')[2]}.lock")
        with suppress(OSError):  # a cache that cannot be written costs only time
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _race(self, path: str, shape: list[int], contestants: RaceCandidates, key: str) -> RaceResult:
        expected = contestants.trials[STOCK]()
        limit = _ROUNDINGS * max(contestants.rounding, _LEAST_ROUNDING)
        results = {STOCK: VariantResult(variant=STOCK, error=0)}
        for name, trial in list(contestants.trials.items())[1:]:
            results[name] = result = self._try_variant(name, trial, expected, f"{key}:{name}")
            if result.error is not None and result.error > limit:
                result.dropped = f"it is off by {result.error:.1e}, and stock by {contestants.rounding:.1e}"
                result.error = result.error if math.isfinite(result.error) else None
            if result.dropped:
                log.warning("The %s variant of %s is not used: %s.", name, path, result.dropped)

        times: dict[str, list[float]] = {name: [] for name, result in results.items() if not result.dropped}
        for _ in range(_ROUNDS):
            for name, taken in times.items():
                taken.append(self._timed(contestants.trials[name]))
        chosen = STOCK
        best = 1.0
        for name, taken in times.items():
            results[name].speed = speed = median(times[STOCK]) / median(taken)
            if speed > _MARGIN * best:
                chosen = name
                best = speed
        return RaceResult(
            path=path,
            device=device_name(self.device),
            shape=shape,
            rounding=contestants.rounding,
            variants=list(results.values()),
            chosen=chosen,
            seconds=median(times[chosen]),
        )

    def _try_variant(self, name: str, trial: Trial, expected: Sequence[Tensor], key: str) -> VariantResult:
        """Try a variant. One that ends the process, or leaves the GPU unusable, leaves a mark for the next attempt."""
        if self._cache.get(key):
            return VariantResult(
                variant=name, dropped=f"it ended the process that tried it. Delete {self._cache.root} to retry"
            )
        self._cache.remember({key: True})
        try:
            with raise_compile_errors():
                result = VariantResult(variant=name, error=relative_error(trial(), expected))
        except KeyboardInterrupt:
            self._cache.remember({key: False})
            raise
        except Exception as error:  # noqa: BLE001 - whatever a kernel or a compiler raises
            result = VariantResult(variant=name, dropped=_first_line(error))
        self._synchronize()
        self._cache.remember({key: False})
        return result

    def _timed(self, trial: Trial) -> float:
        self._synchronize()
        started = time.perf_counter()
        trial()
        self._synchronize()
        return time.perf_counter() - started

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0]


def _machine(device: torch.device) -> list[Any]:
    compilers = [shutil.which(os.environ.get(name, default)) for name, default in (("CC", "gcc"), ("CXX", "g++"))]
    kernels = torch.backends.cudnn.version() if device.type == "cuda" else torch.get_num_threads()
    return [device_name(device), torch.__version__, kernels, compilers, package_version()]

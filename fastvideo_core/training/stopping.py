"""Ending a rank early: with a checkpoint after SIGTERM or Ctrl-C, and immediately if the rank has stalled."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
from torch import nn
from torch.distributed.elastic.timer.file_based_local_timer import FileTimerClient

from fastvideo_core.errors import StoppedError
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.process.lifetime import REPEAT_SECONDS, SAVING_SECONDS, STOP_SIGNALS
from fastvideo_core.training.messages import SUPERVISED, print_message
from fastvideo_core.training.parallel import World

Item = TypeVar("Item")

TIMER_FILE = "TORCHELASTIC_TIMER_FILE"
_FROZEN_SECONDS = 20  # torchrun kills a rank whose watchdog thread is silent for this much longer than the limit
_MIN_SECONDS_AFTER_SIGNAL = 60
_PASSES_AFTER_SIGNAL = 5  # after a signal, the time limit is this many times the longest pass so far


class StopRequest:
    """Records that a signal asked this rank to stop, and raises `StoppedError` at safe points."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.is_requested = False

    def check_together(self) -> None:
        """Stop if any rank was asked to. Every rank calls this. It goes over gloo, so no GPU is waited for."""
        if self._world.total(torch.tensor(int(self.is_requested), device="cpu")):
            raise StoppedError("Interrupted.")

    def check_alone(self) -> None:
        """Stop if this rank was asked to. Rank 0 calls this inside `World.once`, which passes the error on."""
        if self.is_requested:
            raise StoppedError("Interrupted.")

    @contextmanager
    def during_validation(self, decoder: type[nn.Module]) -> Iterator[None]:
        """Check for a stop before each denoiser call, which all ranks make, and each call of rank 0's VAE `decoder`."""

        def check_before_forward(module: nn.Module, _: object) -> None:
            if isinstance(module, Denoiser):
                self.check_together()
            elif isinstance(module, decoder):
                self.check_alone()

        with nn.modules.module.register_module_forward_pre_hook(check_before_forward):
            yield

    @contextmanager
    def listening(self, on_request: Callable[[], None]) -> Iterator[None]:
        """Treat signals as stop requests. A thread also listens, since Python's handlers need the main thread alive."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as undo:
            read_fd, write_fd = os.pipe()
            os.set_blocking(write_fd, False)
            listener = threading.Thread(target=self._listen, args=(read_fd, on_request), daemon=True)
            listener.start()
            undo.callback(os.close, read_fd)
            undo.callback(listener.join)
            undo.callback(os.close, write_fd)
            previous_fd = signal.set_wakeup_fd(write_fd)
            undo.callback(signal.set_wakeup_fd, previous_fd)
            for number in STOP_SIGNALS:
                previous_handler = signal.signal(number, self._request)
                undo.callback(signal.signal, number, previous_handler)
            yield

    def _request(self, *_: object) -> None:
        self.is_requested = True

    def _listen(self, read_fd: int, on_request: Callable[[], None]) -> None:
        """Read signal numbers from the pipe. End the process on a second signal, or if saving takes too long."""
        first_signal_at: float | None = None
        while True:
            timeout = max(0, first_signal_at + SAVING_SECONDS - time.monotonic()) if first_signal_at else None
            readable, _, _ = select.select([read_fd], [], [], timeout)
            if not readable:
                print_message("stalled", f"Rank {self._world.rank} had not saved {SAVING_SECONDS} s after a signal.")
                os._exit(1)
            number = os.read(read_fd, 1)
            if not number:
                return
            if number[0] not in STOP_SIGNALS:
                continue
            if first_signal_at is None:
                first_signal_at = time.monotonic()
                self._request()
                on_request()
            # Under our launcher, ignore repeats: it ends the ranks itself, and may pass one signal on several times.
            elif time.monotonic() - first_signal_at > REPEAT_SECONDS and SUPERVISED not in os.environ:
                message = f"Rank {self._world.rank} ends without waiting for a checkpoint. Those before are kept."
                print_message("stopped", message)
                os._exit(StoppedError.exit_status)


@dataclass
class _Watched(Iterable[Item]):
    """An iterable that calls `on_item` before each item. Unlike a generator, it can be read more than once."""

    items: Iterable[Item]
    on_item: Callable[[], None]

    def __iter__(self) -> Iterator[Item]:
        for item in self.items:
            self.on_item()
            yield item


class Watchdog:
    """A thread that ends a stalled rank. It also keeps extending torchrun's timer, which kills a fully frozen rank."""

    def __init__(self, seconds: float, rank: int) -> None:
        self._limit = seconds
        self._rank = rank
        self._started_at: float | None = None
        self._longest_pass = 0.0
        self._stop = threading.Event()
        self._timer = FileTimerClient(os.environ[TIMER_FILE], signal.SIGKILL) if TIMER_FILE in os.environ else None
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._extend_torchrun_timer()  # now, since the rank may freeze before the thread first wakes
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply the time limit only within the `with` block."""
        self._restart(time.monotonic())
        try:
            yield
        finally:
            self._restart(started_at=None)

    def each(self, items: Iterable[Item]) -> Iterable[Item]:
        """Wrap the items so that the time limit starts afresh whenever an item is taken."""
        return _Watched(items, lambda: self._restart(time.monotonic()))

    def shorten_limit(self) -> None:
        """Shorten the time limit after a signal. A node may have been lost, and NCCL would keep waiting for it."""
        if self._longest_pass:
            shorter = max(_MIN_SECONDS_AFTER_SIGNAL, round(_PASSES_AFTER_SIGNAL * self._longest_pass))
            self._limit = min(self._limit, shorter)

    def _restart(self, started_at: float | None) -> None:
        if self._started_at:
            self._longest_pass = max(self._longest_pass, time.monotonic() - self._started_at)
        self._started_at = started_at

    def _watch(self) -> None:
        while not self._stop.wait(1):
            started_at = self._started_at
            if started_at and time.monotonic() - started_at > self._limit:
                print_message("stalled", f"Rank {self._rank} made no progress for {self._limit:g} s (--stall-seconds).")
                os._exit(1)
            self._extend_torchrun_timer()
        if self._timer:
            with suppress(OSError):
                self._timer.release("alive")

    def _extend_torchrun_timer(self) -> None:
        if self._timer:
            with suppress(OSError):
                self._timer.acquire("alive", time.time() + self._limit + _FROZEN_SECONDS)

"""Ending a rank early: at a checkpoint after SIGTERM or Ctrl-C, and at once if it has stalled."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
_FROZEN_SECONDS = 20  # added to the limit for a rank whose threads do not run at all
_HURRIED_SECONDS, _HURRIED_FACTOR = 60, 5  # the least limit after a signal, and how many of the longest pass it allows


class StopRequest:
    """A request to stop, and the places where the ranks look for one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.is_requested = False

    def check_together(self) -> None:
        """Stop if any rank was asked to. Every rank calls this. It goes over gloo, so no GPU is waited for."""
        if self._world.total(torch.tensor(int(self.is_requested), device="cpu")):
            raise StoppedError("Interrupted.")

    def check_alone(self) -> None:
        """Stop if this rank was asked to. It is for rank 0 within `World.once`, which passes the error on."""
        if self.is_requested:
            raise StoppedError("Interrupted.")

    @contextmanager
    def during_validation(self, decoder: type[nn.Module]) -> Iterator[None]:
        """Look for a request before each pass of a denoiser, which all ranks make, and of rank 0's VAE `decoder`."""

        def before(module: nn.Module, _: object) -> None:
            if isinstance(module, Denoiser):
                self.check_together()
            elif isinstance(module, decoder):
                self.check_alone()

        with nn.modules.module.register_module_forward_pre_hook(before):
            yield

    @contextmanager
    def listening(self, on_request: Callable[[], None]) -> Iterator[None]:
        """Take signals as requests. Handlers wait for the main thread, which may hang, so a thread listens too."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as undo:
            received, sent = os.pipe()
            os.set_blocking(sent, False)
            listener = threading.Thread(target=self._listen, args=(received, on_request), daemon=True)
            listener.start()
            undo.callback(os.close, received)
            undo.callback(listener.join)
            undo.callback(os.close, sent)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sent))
            for number in STOP_SIGNALS:
                undo.callback(signal.signal, number, signal.signal(number, self._request))
            yield

    def _request(self, *_: object) -> None:
        self.is_requested = True

    def _listen(self, received: int, on_request: Callable[[], None]) -> None:
        first = None
        while select.select([received], [], [], first and max(0, first + SAVING_SECONDS - time.monotonic()))[0]:
            if not (number := os.read(received, 1)):
                return
            if number[0] not in STOP_SIGNALS:
                continue
            if first is None:
                first = time.monotonic()
                self._request()
                on_request()
            # Our launcher ends the ranks itself, and one signal to it can reach them several times.
            elif time.monotonic() - first > REPEAT_SECONDS and SUPERVISED not in os.environ:
                print_message(
                    "stopped", f"Rank {self._world.rank} ends without waiting for a checkpoint. Those before are kept."
                )
                os._exit(StoppedError.exit_status)
        print_message("stalled", f"Rank {self._world.rank} had not saved {SAVING_SECONDS} s after a signal.")
        os._exit(1)


class _Watched(Iterable[Item]):
    def __init__(self, items: Iterable[Item], on_item: Callable[[], None]) -> None:
        self._items, self._on_item = items, on_item

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            self._on_item()
            yield item


class Watchdog:
    """A thread that ends a stalled rank. A frozen one cannot end itself, so it also puts off torchrun's timer."""

    def __init__(self, seconds: float, rank: int) -> None:
        self._seconds, self._rank = seconds, rank
        self._since: float | None = None
        self._longest = 0.0
        self._stop = threading.Event()
        self._timer = FileTimerClient(os.environ[TIMER_FILE], signal.SIGKILL) if TIMER_FILE in os.environ else None
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._put_off_timer()  # now, since the rank may freeze before the thread first wakes
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply the limit within this block only."""
        self._restart(time.monotonic())
        try:
            yield
        finally:
            self._restart(None)

    def each(self, items: Iterable[Item]) -> Iterable[Item]:
        """Return the items, of which each has the whole limit to itself whenever it is taken."""
        return _Watched(items, lambda: self._restart(time.monotonic()))

    def hurry(self) -> None:
        """Shorten the limit after a signal, which may mean that a node was lost. NCCL would wait for its ranks."""
        if self._longest:
            self._seconds = min(self._seconds, max(_HURRIED_SECONDS, round(_HURRIED_FACTOR * self._longest)))

    def _restart(self, since: float | None) -> None:
        if self._since:
            self._longest = max(self._longest, time.monotonic() - self._since)
        self._since = since

    def _watch(self) -> None:
        while not self._stop.wait(1):
            if (since := self._since) and time.monotonic() - since > self._seconds:
                print_message(
                    "stalled", f"Rank {self._rank} made no progress for {self._seconds:g} s (--stall-seconds)."
                )
                os._exit(1)
            self._put_off_timer()
        if self._timer:
            with suppress(OSError):
                self._timer.release("alive")

    def _put_off_timer(self) -> None:
        if self._timer:
            with suppress(OSError):
                self._timer.acquire("alive", time.time() + self._seconds + _FROZEN_SECONDS)

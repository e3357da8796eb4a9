"""SIGTERM and Ctrl-C on a rank: a request to stop where a checkpoint can be saved."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from fastvideo_core.errors import StoppedError
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.process.lifetime import REPEAT_SECONDS, SAVING_SECONDS, STOP_SIGNALS
from fastvideo_core.training.messages import SUPERVISED, say
from fastvideo_core.training.parallel import World


class Stop:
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
                say("stopped", f"Rank {self._world.rank} ends without waiting for a checkpoint. Those before are kept.")
                os._exit(StoppedError.exit_status)
        say("stalled", f"Rank {self._world.rank} had not saved {SAVING_SECONDS} s after a signal.")
        os._exit(1)

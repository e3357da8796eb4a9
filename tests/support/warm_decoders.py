"""Reuses decoder processes between tests, since starting three of them takes half the time of a small build."""

import os
from contextlib import contextmanager, suppress
from unittest import mock

_SPARE = {}  # idle decoders, by parent process and environment. They exit when this process does


def _spare():
    key = os.getpid(), frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "HF_")))
    return _SPARE.setdefault(key, [])


@contextmanager
def warm_decoders():
    from fastvideo_core.media.decoder import Decoders

    start = Decoders._start
    close = Decoders.close

    def take(self):
        with suppress(IndexError):
            self._started.add(process := _spare().pop())
            return process
        return start(self)

    def give_back(self):
        while self._idle and len(_spare()) < 4:
            self._started.discard(process := self._idle.pop())
            _spare().append(process)
        close(self)

    with mock.patch.multiple(Decoders, _start=take, close=give_back):
        yield

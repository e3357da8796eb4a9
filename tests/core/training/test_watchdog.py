"""Tests of the watchdog, which has torchrun kill a rank that hangs."""

import json
import os
import signal
import time

from fastvideo_core.training.stopping import TIMER_FILE, Watchdog


def test_watchdog_sets_the_torchrun_timer_on_entry_and_clears_it_on_exit(tmp_path, monkeypatch):
    """The test reads the pipe itself, since torch's server kills its own process along with a late rank."""
    os.mkfifo(pipe := tmp_path / "timer")
    monkeypatch.setenv(TIMER_FILE, str(pipe))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as requests:
        started = time.time()
        with Watchdog(900, rank=0):
            at_once = requests.readlines()
        assert at_once
        first = json.loads(at_once[0])
        last = json.loads(requests.readlines()[-1])
    assert first["pid"] == os.getpid()
    assert first["signal"] == signal.SIGKILL
    assert first["expiration_time"] > started + 900
    assert last["scope_id"] == first["scope_id"]
    assert last["expiration_time"] == -1

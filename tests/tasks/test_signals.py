"""Tests that a signal interrupts a command wherever the command happens to be."""

import sys

from tests.support.processes import Run

SIGNALLED_IN_A_FINALIZER = """
import signal, time
from tasks.runtime.signals import interrupt_on_signals

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

interrupt_on_signals()
try:
    Garbage()
    time.sleep(60)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_signal_that_arrives_during_garbage_collection_still_interrupts():
    result = Run(program=(sys.executable, "-c", SIGNALLED_IN_A_FINALIZER)).finish()
    assert result.stdout == "interrupted\n", result.stderr

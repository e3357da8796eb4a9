"""The workers' counters, which Ray exports to Prometheus. The driver keeps them, so that they outlive a dead actor."""

import time

_DESCRIPTIONS = {
    "samples": "Samples that workers have finished.",
    "busy_seconds": "Time that workers have spent in calls.",
    "calls": "Calls to workers that have ended, failed ones included.",
    "failed_calls": "Calls that raised an error, or whose worker died.",
    "replaced_workers": "Workers that died or broke, and were replaced.",
}


class WorkerCounters:
    """The counters of one kind of worker. Ray names them like ray_fvflow_samples_total."""

    def __init__(self, worker_class: str) -> None:
        from ray.util.metrics import Counter

        self._tags = {"worker": worker_class.rpartition(":")[2]}
        self._counters = {name: Counter(f"fvflow_{name}", text, ("worker",)) for name, text in _DESCRIPTIONS.items()}

    def add(self, name: str, amount: float = 1) -> None:
        if amount > 0:  # Ray refuses 0
            self._counters[name].inc(amount, self._tags)


class CallProgress:
    """Counts the time and the samples of one call while it runs, since a call may take an hour."""

    def __init__(self, counters: WorkerCounters) -> None:
        self._counters = counters
        self._samples = 0
        self._counted_until = time.monotonic()

    def update(self, samples: int) -> None:
        """`samples` is how many the call has finished so far."""
        now = time.monotonic()
        self._counters.add("busy_seconds", now - self._counted_until)
        self._counters.add("samples", samples - self._samples)
        self._counted_until = now
        self._samples = max(samples, self._samples)

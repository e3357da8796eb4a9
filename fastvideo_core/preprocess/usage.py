"""What a run's workers cost, and what its reused tensors would have."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fastvideo_core.dataset.activity import Activity, Cost, Costs
from fastvideo_core.dataset.manifest import Manifest, Usage
from fastvideo_core.preprocess.jobs import ShardStats
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.process.meter import Meter


class RunUsage:
    """Adds up the time for which a run holds workers, busy or not. Other threads may ask it."""

    def __init__(self, plan: Plan, previous: Manifest) -> None:
        known = previous.usage.encoded  # format 1 has only the last run's figures
        self._seconds = Counter(previous.usage.model_seconds if known else previous.timing.models)
        self._encoded, self._before = Counter(known or previous.timing.encoded), previous.usage.spent_in_all
        encoders, samples = {part.counted_as for part in plan.recipe.parts}, len(plan.input.screened.samples)
        self._saved_seconds = sum(
            (samples - plan.to_encode.get(name, 0)) * self._seconds[name] / self._encoded[name]
            for name in encoders
            if self._encoded[name]
        )
        self._meter, self._gpus = Meter("start workers"), 0.0
        self._holding = (Cost(), 0, 0.0)  # the cost of the stages that have ended; and this one's workers, and start

    @contextmanager
    def stage(self, meter: Meter, workers: int, gpus_per_worker: float) -> Iterator[None]:
        self._holding = self._spent(), workers, time.monotonic()
        self._meter, self._gpus = meter, gpus_per_worker
        try:
            yield
        finally:
            self._meter, self._holding = Meter("commit"), (self._spent(), 0, 0.0)

    def activity(self) -> Activity:
        return Activity.of(self._meter, self._costs())

    def as_stored(self, stats: ShardStats) -> Usage:
        seconds, encoded = self._seconds + Counter(stats.seconds), self._encoded + Counter(stats.encoded)
        return Usage(**dict(self._costs()), model_seconds=dict(seconds), encoded=dict(encoded))

    def _costs(self) -> Costs:
        spent = self._spent()
        return Costs(spent=spent, saved=Cost.of(self._saved_seconds, self._gpus), spent_in_all=self._before + spent)

    def _spent(self) -> Cost:
        ended, workers, since = self._holding
        return ended + Cost.of(workers * (time.monotonic() - since), self._gpus)

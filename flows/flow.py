"""What all our flows have in common."""

from functools import partial

import prefect
from prefect.task_runners import ThreadPoolTaskRunner

# Threads only wait for actors, and submission is bounded by the pool's size, so this limit is never the bottleneck.
flow = partial(prefect.flow, persist_result=False, task_runner=ThreadPoolTaskRunner(max_workers=4096))

"""Generating in the caller's own process."""

from collections.abc import Callable, Mapping
from typing import Any

from fastvideo_core.evaluation.generation.plan import GenerationPlan, GenerationSummary, plan_generation
from fastvideo_core.evaluation.generation.settings import GenerationSettings

OnProgress = Callable[[str, int, int], None]


def generate_from_prompts(
    settings: GenerationSettings | Mapping[str, Any], *, on_progress: OnProgress | None = None
) -> GenerationSummary:
    """Write a video for each prompt and seed in this process, with any LoRAs, unless it is there already.

    `settings` has the keys of `fvflow generate`. `on_progress` is given "generate", the videos that are done and
    their total.
    """
    return make_videos(plan_generation(GenerationSettings.coerce(settings)), on_progress or (lambda *_: None))


def make_videos(plan: GenerationPlan, on_progress: OnProgress) -> GenerationSummary:
    if pending := plan.pending:
        from fastvideo_core.evaluation.generation.worker import VideoMaker  # torch takes seconds

        maker = VideoMaker(plan)
        on_progress("generate", 0, len(pending))
        for done, request in enumerate(pending, 1):
            maker.make(request)
            on_progress("generate", done, len(pending))
    return plan.summary()

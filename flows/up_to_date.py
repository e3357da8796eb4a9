"""Answers a command that has nothing left to do, without starting Prefect or Ray or importing torch.

A dataset and a table of clips know by themselves whether they are up to date. The later stages would have to start
their workers to find out. So `run` and `distill` store those stages' summaries, with listings of the files that they
depend on, and return the stored summaries for as long as the listings and the settings are unchanged.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from fastvideo_core.config.settings import Settings
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.dataset import paths
from fastvideo_core.dataset.integrity import load_result, save_result
from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.files.listing import ListingRecord, tree
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.preprocess.settings import DatasetSettings
from fastvideo_core.preprocess.up_to_date import request_key, unchanged_summary
from fastvideo_core.summary import Block, StagedSummary, Summary
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.version import package_version
from flows.settings import StagedSettings
from tasks.ui.terminal import plain_lines

_RESULT_FILE = ".fvflow-result.json"


class RecordedSummary(Summary):
    """The stored summary of a stage, as the stage would report it if it ran again."""

    fields: dict[str, Any]
    lines: list[str]

    def describe(self) -> Iterator[Block]:
        yield from self.lines

    def all_warnings(self) -> list[str]:
        return list(self.fields.get("warnings", ()))

    def as_dict(self) -> dict[str, Any]:
        return self.fields


def result_without_workers(settings: Settings) -> Summary | None:
    """Return the summary of `curate`, `preprocess`, `run` or `distill`, or None if the command has work for workers."""
    if isinstance(settings, StagedSettings):
        return _unchanged_stages(settings)
    if isinstance(settings, DatasetSettings):
        return _unchanged_dataset(settings)
    if isinstance(settings, CurationSettings) and Storage(settings.output_dir).children():
        from fastvideo_core.curation.run import refilter_from_cache

        return refilter_from_cache(settings)
    return None


def _unchanged_dataset(settings: DatasetSettings) -> Summary | None:
    storage = Storage(settings.output_dir)
    check_writable(storage)
    if not storage.size(paths.LAST_RESULT):  # return before opening the model, which may send a request to the Hub
        return None
    request = request_key(settings, open_model(settings.model_path, settings.cache))
    summary = unchanged_summary(settings.output_dir, request)
    return summary.checked(settings.max_failed) if summary else None


def _unchanged_stages(settings: StagedSettings) -> Summary | None:
    storage = Storage(settings.output_dir)
    recorded = load_result(storage, _RESULT_FILE, stages_key(settings)) if storage.size(_RESULT_FILE) else None
    if not recorded:
        return None
    stages = {}
    for name, stage in settings.stages_in_order.items():
        summary = RecordedSummary(**recorded[name]) if name in recorded else result_without_workers(stage)
        if summary is None:
            return None
        stages[name] = summary
    return StagedSummary(output_dir=settings.output_dir, stages=stages, top_level=("validate",))


def stages_key(settings: StagedSettings) -> str:
    """Return a content key of the settings, and of each model and LoRA that the flow does not make itself."""
    models = [open_model(path, settings.cache) for path in settings.input_models]
    weights = [[model.name, model.weights_key()] for model in models]
    first_run = next(stage for stage in settings.stages_in_order.values() if isinstance(stage, TrainSettings))
    loras = [lora.digest() for lora in open_loras(first_run.init_lora, settings.cache)]
    return key_of("stages", package_version(), settings.model_dump(mode="json"), weights, loras)


def record_stages(settings: StagedSettings, key: str, listings: ListingRecord, summary: StagedSummary) -> None:
    """Store the summaries of training and later stages. `listings` has the files that those later stages read."""
    recorded = {}
    for name, stage in settings.stages_in_order.items():
        if isinstance(stage, CurationSettings | DatasetSettings):
            continue
        datasets = dict(stage.datasets) if isinstance(stage, TrainSettings) else {}
        with listings.recording():
            for folder in (*datasets, dict(stage)["output_dir"]):
                deque(tree(folder), maxlen=0)  # walks the folder, which adds its listing to `listings`
        repeat = _summary_if_run_again(summary.stages[name])
        recorded[name] = {"fields": repeat.as_dict(), "lines": list(plain_lines(repeat.describe()))}
    save_result(Storage(settings.output_dir), _RESULT_FILE, key, listings, recorded)


def _summary_if_run_again(summary: Summary) -> Summary:
    """Return the summary that the stage would give if it ran again, training no step and generating no video."""
    fields = dict(summary)
    if "resumed_from" in fields:
        return summary.model_copy(update={"resumed_from": fields["steps"]})
    if "generated" in fields:
        return summary.model_copy(update={"generated": 0, "reused": fields["generated"] + fields["reused"]})
    return summary

"""The results of commands that have nothing to do, found without Prefect or Ray."""

from collections import deque
from typing import Any

from fastvideo_core.families import open_model
from fastvideo_core.files.listing import tree
from fastvideo_core.files.observations import Observations
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.up_to_date import request_key, unchanged_summary
from fastvideo_core.store import last_result, layout
from fastvideo_core.store.writer import check_writable
from fastvideo_core.version import package_version
from flows.settings import CurateSettings, PipelineSettings, PreprocessSettings

_RECORD = ".fvflow-result.json"


def unchanged_dataset(settings: PreprocessSettings) -> dict[str, Any] | None:
    check_writable(storage := Storage(settings.output_dir))
    if not storage.size(layout.LAST_RESULT):  # then the Hub need not be asked twice
        return None
    request = request_key(settings, open_model(settings.model_path, settings.cache))
    summary = unchanged_summary(settings.output_dir, request)
    return summary.checked(settings.max_failed).model_dump() if summary else None


def unchanged_pipeline(settings: PipelineSettings) -> dict[str, Any] | None:
    if not (storage := Storage(settings.output_dir)).size(_RECORD):
        return None
    model = open_model(settings.train.model_path, settings.train.cache)
    later_stages = last_result.recall(storage, _RECORD, pipeline_key(settings, model))
    first = {"curate": chosen_again(settings.curate)} if later_stages and settings.curate else {}
    if later_stages and all(first.values()) and (dataset := unchanged_dataset(settings.preprocess)):
        stages = [*first.values(), dataset, later_stages.get("compare")]
        warnings = [each for stage in stages if stage for each in stage["warnings"]]
        return later_stages | first | {"preprocess": dataset, "warnings": warnings}
    return None


def chosen_again(settings: CurateSettings) -> dict[str, Any] | None:
    """Update a table of clips here, if nothing has to be decoded for that."""
    from fastvideo_core.curation.in_process import choose_again

    summary = choose_again(settings) if Storage(settings.output_dir).children() else None
    return summary.model_dump() if summary else None


def pipeline_key(settings: PipelineSettings, model: Model) -> str:
    """`model` is the one that is trained."""
    return key_of(package_version(), settings.model_dump(mode="json"), model.name, model.repository.stamp())


def remember_pipeline(settings: PipelineSettings, key: str, seen: Observations, summary: dict[str, Any]) -> None:
    """`seen` has the files that validation read."""
    train, compared = settings.train, filter(None, [settings.compare.output_dir if settings.compare else None])
    with seen.recording():
        for folder in (*dict(train.datasets), train.output_dir, settings.validation.output_dir, *compared):
            deque(tree(folder), maxlen=0)
    repeat = summary | {"train": summary["train"] | {"resumed_from": summary["train"]["steps"]}}
    if found := summary.get("compare"):
        repeat["compare"] = found | {"generated": 0, "reused": found["generated"] + found["reused"]}
    last_result.remember(Storage(settings.output_dir), _RECORD, key, seen, repeat)

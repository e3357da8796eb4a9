"""The results of commands that have nothing to do, found without Prefect or Ray."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from fastvideo_core.dataset import last_result, paths
from fastvideo_core.dataset.writer import check_writable
from fastvideo_core.files.listing import ListingRecord, tree
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.families import open_model
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.preprocess.up_to_date import request_key, unchanged_summary
from fastvideo_core.version import package_version
from flows.distill_settings import DistillSettings
from flows.settings import CurateSettings, PipelineSettings, PreprocessSettings
from flows.stages import StagedSettings

_RECORD = ".fvflow-result.json"


def unchanged_dataset(settings: PreprocessSettings) -> dict[str, Any] | None:
    check_writable(storage := Storage(settings.output_dir))
    if not storage.size(paths.LAST_RESULT):  # then the Hub need not be asked twice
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


def unchanged_distillation(settings: DistillSettings) -> dict[str, Any] | None:
    if not (storage := Storage(settings.output_dir)).size(_RECORD):
        return None
    later_stages = last_result.recall(storage, _RECORD, distillation_key(settings))
    datasets = {name: later_stages and unchanged_dataset(stage) for name, stage in settings.datasets.items()}
    return later_stages | datasets if later_stages and all(datasets.values()) else None


def chosen_again(settings: CurateSettings) -> dict[str, Any] | None:
    """Update a table of clips here, if nothing has to be decoded for that."""
    from fastvideo_core.curation.stage import refilter_from_cache

    summary = refilter_from_cache(settings) if Storage(settings.output_dir).children() else None
    return summary.model_dump() if summary else None


def pipeline_key(settings: PipelineSettings, model: Model) -> str:
    """`model` is the one that is trained."""
    return _key(settings, [model], settings.train.init_lora)


def _key(settings: StagedSettings, models: Sequence[Model], init_lora: Sequence[str]) -> str:
    weights = [[model.name, model.weights_key()] for model in models]
    loras = [each.digest() for each in open_loras(init_lora, settings.cache)]
    return key_of(package_version(), settings.model_dump(mode="json"), weights, loras)


def remember_pipeline(settings: PipelineSettings, key: str, seen: ListingRecord, summary: dict[str, Any]) -> None:
    """`seen` has the files that validation read."""
    train, compared = settings.train, filter(None, [settings.compare.output_dir if settings.compare else None])
    folders = *dict(train.datasets), train.output_dir, settings.validation.output_dir, *compared
    _remember(settings.output_dir, key, seen, folders, summary)


def distillation_key(settings: DistillSettings) -> str:
    """Key the settings, and each model that the flow does not make itself."""
    first, last = settings.ode_init or settings.train, settings.train
    models = settings.model_path, first.model_path, last.teacher_path, last.critic_path, settings.judge.teacher_path
    return _key(settings, [open_model(path, settings.cache) for path in models if path], first.init_lora)


def remember_distillation(settings: DistillSettings, key: str, seen: ListingRecord, summary: dict[str, Any]) -> None:
    """`seen` has the files that the judgement read."""
    runs = settings.runs.values()
    folders = [folder for run in runs for folder in (*dict(run.datasets), run.output_dir)]
    _remember(settings.output_dir, key, seen, [*folders, settings.judge.output_dir], summary)


def _remember(root: str, key: str, seen: ListingRecord, folders: Iterable[str], summary: dict[str, Any]) -> None:
    with seen.recording():
        for folder in folders:
            deque(tree(folder), maxlen=0)
    repeat = dict(summary)
    for name in filter(summary.get, ("ode_init", "train")):
        repeat[name] = summary[name] | {"resumed_from": summary[name]["steps"]}
    for name in filter(summary.get, ("compare", "judge")):
        repeat[name] = summary[name] | {"generated": 0, "reused": summary[name]["generated"] + summary[name]["reused"]}
    last_result.remember(Storage(root), _RECORD, key, seen, repeat)

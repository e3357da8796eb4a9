"""Training a LoRA or a student for each of a model's two experts.

The request becomes a pair of runs, in the subfolders high/ and low/. Their weights are then combined into one export.

Each student is scored at its own noise levels. A single run for both would hold six transformers, where the larger of
the two runs holds four.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastvideo_core.dataset.metadata_files import join_keys
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import copy_file
from fastvideo_core.models.exports import AWAITS_RESTART, ExportMetadata, is_exported
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, expert_file_name, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.training.run_folder import EXPORT, SUMMARY, RunFolder
from fastvideo_core.training.saving.publishing import publish_export
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary

_DEFAULT_RANK = TrainSettings.model_fields["lora_rank"].default
_COPIED_BYTES = 64 << 20  # in each request to an object store


def split_into_runs(settings: TrainSettings, model: Model) -> list[TrainSettings]:
    """Return the settings of each run that the request needs: one run, or one for each expert."""
    trains_both = settings.lora_training or settings.method.few_step
    if settings.expert or not trains_both or len(model.transformers) < 2:
        return [settings]
    if RunFolder(settings.output_dir).has_started():
        raise RequestError(f"{settings.output_dir} is a run of one expert. Give its --expert, or another --output-dir.")
    if not RunFolder(join(settings.output_dir, EXPERTS[0])).has_started():
        RunFolder(settings.output_dir).check_available()
    if settings.resume_from_checkpoint:
        raise RequestError("A checkpoint is of one expert. Give its --expert, or start both from --init-lora.")
    experts_with_lora = {lora.expert for lora in open_loras(settings.init_lora, settings.cache)}  # None means both
    runs = []
    for expert in EXPERTS:
        update: dict[str, Any] = {"expert": expert, "output_dir": join(settings.output_dir, expert)}
        if settings.lora_training:
            update["export_adapter_only"] = True
        if not experts_with_lora & {expert, None}:  # no --init-lora applies, so this expert starts a fresh LoRA
            update |= {"init_lora": (), "lora_rank": settings.lora_rank or _DEFAULT_RANK}
        runs.append(settings.model_copy(update=update))
    return runs


def other_expert_folder(settings: TrainSettings) -> RunFolder | None:
    """Return the folder of the other expert's run, which may not exist yet, or None if this run has no partner."""
    if not settings.expert or name_of(settings.output_dir) != settings.expert:
        return None
    return RunFolder(join(parent(settings.output_dir), "low" if settings.expert == "high" else "high"))


def partner_run(settings: TrainSettings) -> RunFolder | None:
    """Find the other run of a pair, such as OUT/high for OUT/low, if it trained the other expert of the same model."""
    folder = other_expert_folder(settings)
    if folder is None or folder.storage.size(AWAITS_RESTART) is not None:
        return None
    stored = folder.settings()
    shared = "objective" if settings.method.makes_student else "model_path"  # `high_student_key` compares by content
    is_of_the_pair = stored.get("expert") in set(EXPERTS) - {settings.expert}
    return folder if is_of_the_pair and stored.get(shared) == getattr(settings, shared) else None


def high_student_key(settings: TrainSettings, model: Model, student: Student | None) -> int | list[int] | None:
    """Return the checksum of the high-noise student that a low-noise one follows. Refuse a missing or unfit one."""
    partner = partner_run(settings)
    if not partner or not is_exported(partner.storage.root):
        raise RequestError(
            "A low-noise student learns to follow a finished high-noise one. Leave out --expert to distil both, or "
            "distil --expert high into OUT/high first, and then --expert low into OUT/low."
        )
    high = partner.export_metadata(EXPORT)
    if not high.student or Student.from_stored(high.student) != student:
        raise RequestError(f"The student in {partner.storage.root} has other timesteps or another shift. Give those.")
    if high.base_weights != {model.transformers[0]: model.identity(model.transformers[0])}:
        raise RequestError(f"The student in {partner.storage.root} started from another model. Give that model.")
    return high.weights_checksum


def combine_runs(settings: TrainSettings, summaries: Sequence[TrainSummary]) -> TrainSummary:
    """Return the request's summary. After a pair of runs, first copy both experts into the request's own export."""
    if len(summaries) == 1:
        return summaries[0]
    folder = RunFolder(settings.output_dir)
    if not is_exported(settings.output_dir):
        metadata = _metadata_of_pair(*(folder.export_metadata(f"{expert}/{EXPORT}") for expert in EXPERTS))
        with publish_export(folder, EXPORT, check_stop=lambda: None) as target:
            for name, source in _files_of_pair(folder, is_lora=settings.lora_training).items():
                _copy(folder, source, target / name)
            metadata.write(target)
    experts = {expert: run.model_dump() for expert, run in zip(EXPERTS, summaries, strict=True)}
    summary = summaries[-1].model_copy(update={"export": folder.location(EXPORT), "experts": experts})
    folder.write_json(SUMMARY, summary.model_dump())
    return summary


def _files_of_pair(folder: RunFolder, *, is_lora: bool) -> dict[str, str]:
    """Map each file of a pair's export to its source in the pair's folder: two LoRAs, or a model with both experts."""
    files = dict[str, str]()
    for expert in EXPERTS:
        export = f"{expert}/{EXPORT}"
        if is_lora:
            files |= {expert_file_name(file, expert): f"{export}/{file}" for file in (DIFFUSERS_FILE, COMFYUI_FILE)}
            continue
        for name in folder.export_metadata(export).files or ():
            if name.startswith("transformer_2/") == (expert == "low"):
                files[name] = f"{export}/{name}"
    return files


def _copy(folder: RunFolder, name: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if folder.storage.local:
        copy_file(Path(folder.location(name)), target)
        return
    with folder.storage.open(name) as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy, _COPIED_BYTES)


def _metadata_of_pair(high: ExportMetadata, low: ExportMetadata) -> ExportMetadata:
    """Merge the export metadata of the two experts into metadata that is true of both."""
    pair = high.replace(
        expert=None,
        files=None,
        weights_checksum=[high.weights_checksum, low.weights_checksum],
        held_out=[id for id in high.held_out if id in low.held_out],
        trained_on=None,
    )
    if high.base_weights:
        pair = pair.replace(base_weights=high.base_weights | low.base_weights)
    if high.teacher and low.teacher:
        pair = pair.replace(
            teacher=high.teacher.model_copy(update={"weights": high.teacher.weights | low.teacher.weights})
        )
    if high.trained_on is not None and low.trained_on is not None:
        footage_keys = {*high.trained_on.split(), *low.trained_on.split()}  # each is stored as space-separated keys
        pair = pair.replace(trained_on=join_keys(footage_keys))
    return pair

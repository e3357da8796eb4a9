"""Training a LoRA for each of a model's two experts.

The request becomes a pair of runs, in the subfolders high/ and low/. Their LoRAs are then combined into one export.
"""

from collections.abc import Sequence

from fastvideo_core.dataset.metadata_files import join_keys
from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.models.exports import ExportMetadata, is_exported
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import COMFYUI_FILE, DIFFUSERS_FILE, expert_file_name, open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.training.run_folder import EXPORT, SUMMARY, RunFolder
from fastvideo_core.training.saving.publishing import publish_export
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.summaries import TrainSummary

_DEFAULT_RANK = TrainSettings.model_fields["lora_rank"].default


def split_into_runs(settings: TrainSettings, model: Model) -> list[TrainSettings]:
    """Return the settings of each run that the request needs: one run, or one for each expert."""
    if settings.expert or not settings.lora_training or len(model.transformers) < 2:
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
        update = {"expert": expert, "output_dir": join(settings.output_dir, expert), "export_adapter_only": True}
        if not experts_with_lora & {expert, None}:  # no --init-lora applies, so this expert starts a fresh LoRA
            update |= {"init_lora": (), "lora_rank": settings.lora_rank or _DEFAULT_RANK}
        runs.append(settings.model_copy(update=update))
    return runs


def other_expert_folder(settings: TrainSettings) -> RunFolder | None:
    """Return the folder of the other expert's run, which may not exist yet, or None if this run has no partner."""
    if not settings.expert or name_of(settings.output_dir) != settings.expert:
        return None
    return RunFolder(join(parent(settings.output_dir), "low" if settings.expert == "high" else "high"))


def combine_runs(settings: TrainSettings, summaries: Sequence[TrainSummary]) -> TrainSummary:
    """Return the request's summary. After a pair of runs, first copy both LoRAs into the request's own export."""
    if len(summaries) == 1:
        return summaries[0]
    folder = RunFolder(settings.output_dir)
    if not is_exported(settings.output_dir):
        metadata = _metadata_of_pair(*(folder.export_metadata(f"{expert}/{EXPORT}") for expert in EXPERTS))
        with publish_export(folder, EXPORT, check_stop=lambda: None) as target:  # small, so never interrupted
            for expert in EXPERTS:
                for file in (DIFFUSERS_FILE, COMFYUI_FILE):
                    content = folder.storage.read(f"{expert}/{EXPORT}/{file}")
                    (target / expert_file_name(file, expert)).write_bytes(content)
            metadata.write(target)
    experts = {expert: run.model_dump() for expert, run in zip(EXPERTS, summaries, strict=True)}
    summary = summaries[-1].model_copy(update={"export": folder.location(EXPORT), "experts": experts})
    folder.write_json(SUMMARY, summary.model_dump())
    return summary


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
    if high.trained_on is not None and low.trained_on is not None:
        footage_keys = {*high.trained_on.split(), *low.trained_on.split()}  # each is stored as space-separated keys
        pair = pair.replace(trained_on=join_keys(footage_keys))
    return pair

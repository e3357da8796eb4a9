"""`fvflow export`: writes one step's weights, samples, model card and ComfyUI workflow, and may push them."""

import json
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.keys import key_of
from fastvideo_core.models.comfyui import Graph
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.exports import file_key
from fastvideo_core.models.places import shared_name
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.sharing import hub
from fastvideo_core.sharing.card import CARD_FILE, model_card, workflow_file
from fastvideo_core.sharing.folder import SharedFolder
from fastvideo_core.sharing.header import file_header
from fastvideo_core.sharing.samples import SharedSample, find_samples, remember_samples, sample_files
from fastvideo_core.sharing.selection import Selection, Snapshot, select_step
from fastvideo_core.sharing.settings import ExportSettings
from fastvideo_core.sharing.workflow import build_workflow
from fastvideo_core.summary import Block, Bullet, Summary

_WEIGHTS_VERSION = 1  # raise it when the same snapshot and header give another file, so that it is written again


class ExportSummary(Summary):
    """The files of one shared step. Each is named relative to `output_dir`."""

    output_dir: str
    step: str  # as --step takes it
    why_this_step: str
    weights: list[str]  # one file, or one for each expert
    card: str
    workflow: str | None  # None if ComfyUI cannot run the weights
    samples: list[str]
    written: list[str]  # the files that were missing or out of date
    url: str | None = None  # of the repository, after a push
    is_private: bool | None = None
    warnings: list[str]

    @property
    def files(self) -> list[str]:
        return [*self.weights, self.card, *filter(None, [self.workflow]), *self.samples]

    def describe(self) -> Iterator[Block]:
        yield f"Exported step {self.step}, {self.why_this_step}, to {self.output_dir}:"
        yield from map(Bullet, self.files)
        if self.url:
            yield f"Pushed to {self.url}, which is {'private' if self.is_private else 'public'}."


def export_step(settings: ExportSettings) -> ExportSummary:
    selection = select_step(settings)
    if settings.push_to:
        hub.check_can_push(settings.push_to, may_be_public=settings.public)
    folder = SharedFolder(settings.output_dir or join(settings.run, "share", selection.stem))
    samples, record = find_samples(selection, folder)
    graph = build_workflow(selection, record)

    weights = {selection.file_name(snapshot): snapshot for snapshot in selection.snapshots}
    contents = {sample.file: sample.mp4 for sample in samples if not sample.is_kept}
    if graph:
        contents[workflow_file(selection)] = json.dumps(graph.as_json(), indent=2).encode()
    contents[CARD_FILE] = model_card(selection, record, samples, graph).encode()

    folder.check_free([*weights, *contents])
    outcomes = {}
    for name, snapshot in weights.items():
        header = file_header(selection, snapshot, record, samples)
        source_key = key_of(_WEIGHTS_VERSION, header, _key_of_snapshot(snapshot))
        outcomes[name] = folder.write(name, source_key, partial(_write_weights, selection, snapshot, header))
    for name, content in contents.items():
        outcomes[name] = folder.write_bytes(name, content)
    remember_samples(selection, folder, samples)
    for name in set(sample_files(selection)) - {sample.file for sample in samples}:
        folder.remove_unless_edited(name)  # it may be of other weights, or private by now

    warnings = list(_warnings(selection, samples, graph))
    for name, outcome in outcomes.items():
        if outcome == "edited":
            warnings.append(f"{name} has been edited, and is kept. To have it written again, delete it.")
    summary = ExportSummary(
        output_dir=folder.storage.root,
        step=str(selection.steps),
        why_this_step=selection.why_this_step,
        weights=list(weights),
        card=CARD_FILE,
        workflow=workflow_file(selection) if graph else None,
        samples=[sample.file for sample in samples],
        written=[name for name, outcome in outcomes.items() if outcome == "written"],
        warnings=warnings,
    )
    return _pushed(summary, settings.push_to, may_be_public=settings.public) if settings.push_to else summary


def _key_of_snapshot(snapshot: Snapshot) -> list[str]:
    """Hash the files that a shared file is made from. A user may have edited them since training."""
    if snapshot.lora:
        return [snapshot.lora.digest()]
    storage = Storage(join(snapshot.location, snapshot.component))
    return [file_key(storage, name) for name in sorted(storage.sizes(""))]


def _write_weights(selection: Selection, snapshot: Snapshot, header: dict[str, str], path: Path) -> None:
    with imports_without_gc():
        from fastvideo_core.sharing.weights import write_weights  # imports torch, which nothing else here needs

    write_weights(selection, snapshot, header, path)


def _warnings(selection: Selection, samples: list[SharedSample], graph: Graph | None) -> Iterator[str]:
    if not samples:
        yield f"The card has no samples, as this step has none that may be shared. {_how_to_get_samples(selection)}"
    if any(not sample.record.prompt for sample in samples):
        yield "The card withholds prompts that may be captions of your dataset. To show some, compare with --prompt."
    if any(sample.record.image_source for sample in samples):
        yield "The samples begin with the images that you gave. Check that these may be shared."
    if any(sample.record.control_source for sample in samples):
        yield "The samples follow the controls that you gave. Check that these may be shared."
    published = selection.model.family.published_model(selection.model)
    if selection.metadata.control:
        yield "There is no workflow for in-context weights. In ComfyUI, use Lightricks' IC-LoRA workflow."
    elif not graph:
        yield f"There is no workflow, since fvflow knows none that loads these weights of {published.title}."
    base_name = name_of(shared_name(selection.metadata.base_model or ""))
    loads_usual_base = graph and any(published.files.get(name) in graph.files for name in selection.model.transformers)
    if loads_usual_base and not selection.base_files and not base_name.lower().startswith(published.title.lower()):
        yield (
            f"The workflow loads ComfyUI's file of {published.title}, and the run was trained from '{base_name}'. If "
            "that is another model, choose its file in the workflow."
        )


def _how_to_get_samples(selection: Selection) -> str:
    if selection.metadata.student:
        return "A student's come from the --validation-prompts of its training."
    high, low = selection.steps
    if high != low:
        return "For some, export a pair of steps that `fvflow compare` has shown with your own prompts."
    image = " --image ..." if selection.model.geometry.conditions.requires(FIRST_FRAME) else ""
    control = " --control ..." if selection.metadata.control else ""
    command = f"fvflow compare {shlex.quote(selection.run)} --steps {high} --prompt ...{image}{control}"
    return f"For some, run `{command}`, and export again with --step {high}."


def _pushed(summary: ExportSummary, repository: str, *, may_be_public: bool) -> ExportSummary:
    folder = Storage(summary.output_dir)
    upload = hub.push(repository, folder, summary.files, f"Export step {summary.step}", may_be_public=may_be_public)
    warnings = list(summary.warnings)
    for name in upload.kept:
        warnings.append(f"{name} was changed on the Hub, and is kept there. To replace it, delete it on the Hub.")
    if may_be_public and upload.is_private:
        warnings.append(f"{repository} stays private, since it has a history. Make it public in its settings.")
    return summary.model_copy(update={"url": upload.url, "is_private": upload.is_private, "warnings": warnings})

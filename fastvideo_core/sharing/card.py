"""Writes the model card: a README.md with the front matter that the Hugging Face Hub reads."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import yaml

from fastvideo_core.files.markdown import escape_markdown, inline_code
from fastvideo_core.files.text import printable, storable
from fastvideo_core.models.comfyui import ComfyFile, Graph
from fastvideo_core.models.conditions import FIRST_FRAME
from fastvideo_core.models.places import shared_name
from fastvideo_core.models.repositories import HUB_ID
from fastvideo_core.sampling.record import SamplingRecord
from fastvideo_core.sharing.samples import SharedSample
from fastvideo_core.sharing.selection import Selection
from fastvideo_core.sharing.workflow import extra_lora_file, sampler_name, sampling_stages

CARD_FILE = "README.md"


def workflow_file(selection: Selection) -> str:
    return f"{selection.stem}_workflow.json"


def summary_line(selection: Selection) -> str:
    """Say what the weights are, in one sentence that holds no text of the user's."""
    model = selection.model
    kind = "LoRA" if selection.is_lora else "fine-tune"
    if selection.metadata.student:
        kind = f"few-step {kind}"
    if selection.metadata.control:
        kind = f"control-following {kind}"
    return f"A {kind} of {model.family.published_model(model).title}, trained with fvflow."


def describe_settings(selection: Selection, record: SamplingRecord) -> str:
    """List the sampling settings in one line, in ComfyUI's words."""
    stages = sampling_stages(selection.model, record)
    parts = [f"{record.width}x{record.height}, {record.frames} frames at {record.fps:g} fps"]
    if len(stages) == 1:
        parts += [f"steps {record.steps}", f"CFG {record.guidance:g}"]
    else:
        parts.append(f"steps {record.steps} ({stages[0].steps} at high noise, {stages[1].steps} at low noise)")
        parts.append(f"CFG {record.guidance:g} at high noise, {record.low_noise_guidance:g} at low noise")
    if record.flow_shift:
        parts.append(f"shift {record.flow_shift:.4g}")
    else:
        parts.append(f"sigmas {', '.join(f'{sigma:.4g}' for sigma in record.sigmas)}")
    if selection.student and selection.student.block_frames:
        parts.append(f"blocks of {selection.student.block_frames} latent frames")
    else:
        parts.append(f"sampler {sampler_name(record, record.steps)}")
    for lora in record.extra_loras:
        scope = f" at {lora.expert} noise" if lora.expert else ""
        parts.append(f"with {extra_lora_file(lora).name}{scope}, strength {lora.strength:g}")
    return "; ".join(parts)


def model_card(selection: Selection, record: SamplingRecord, samples: list[SharedSample], graph: Graph | None) -> str:
    front_matter = yaml.safe_dump(_front_matter(selection, samples), allow_unicode=True, sort_keys=False, width=10_000)
    paragraphs = [
        f"---\n{front_matter}---",
        *_introduction(selection, record),
        *_samples_section(selection, record, samples),
        *_comfyui_section(selection, graph),
        *_fvflow_section(selection),
    ]
    return printable("\n\n".join(paragraphs)) + "\n"


def _front_matter(selection: Selection, samples: list[SharedSample]) -> dict[str, Any]:
    model = selection.model
    task = "image-to-video" if model.geometry.conditions.requires(FIRST_FRAME) else "text-to-video"
    if selection.metadata.control:
        task = "video-to-video"
    fields: dict[str, Any] = {"pipeline_tag": task, "tags": [task, "fvflow"]}
    if selection.is_lora:
        fields["tags"] += ["lora", "template:diffusion-lora"]
    on_hub = HUB_ID.fullmatch(selection.metadata.base_model or "")
    hub_id = f"{on_hub['owner']}/{on_hub['name']}" if on_hub else model.family.published_model(model).hub_id
    if hub_id:
        fields["base_model"] = hub_id
        fields["base_model_relation"] = "adapter" if selection.is_lora else "finetune"
    if selection.metadata.trigger_word:
        fields["instance_prompt"] = _one_line(selection.metadata.trigger_word)
    if samples:
        texts = [_one_line(sample.record.prompt) or "-" for sample in samples]  # the Hub needs a text for each
        fields["widget"] = [
            {"text": text, "output": {"url": sample.file}} for text, sample in zip(texts, samples, strict=True)
        ]
    return fields


def _introduction(selection: Selection, record: SamplingRecord) -> Iterator[str]:
    metadata = selection.metadata
    yield f"# {escape_markdown(selection.name)}"
    yield f"{summary_line(selection)} The licence of its base model applies to it."
    facts = []
    if metadata.trigger_word:
        facts.append(f"Trigger word: {inline_code(metadata.trigger_word)}")
    if control := metadata.control:
        source = f"{inline_code(control.computed)} of a video" if control.computed else "a video or a picture"
        facts.append(f"In-context control: {source}, with a reference downscale factor of {control.downscale}")
    for snapshot in selection.snapshots:
        label = f"The {snapshot.expert}-noise expert" if snapshot.expert else "The weights"
        facts.append(f"{label}, at step {snapshot.step}: {_link(selection.file_name(snapshot))}")
    if metadata.base_model:
        facts.append(f"Trained from: {inline_code(shared_name(metadata.base_model))}")
    facts.append(f"Settings: {escape_markdown(describe_settings(selection, record))}")
    yield _bullets(facts)


def _samples_section(selection: Selection, record: SamplingRecord, samples: list[SharedSample]) -> Iterator[str]:
    if not samples:
        return
    yield "## Samples"
    yield "<Gallery />"
    usual_settings = describe_settings(selection, record)
    items = []
    for sample in samples:
        parts = [inline_code(sample.record.prompt) or "its prompt is private"]
        if sample.record.seed is not None:
            parts.append(f"seed {sample.record.seed}")
        settings = describe_settings(selection, sample.record)
        if settings != usual_settings:
            parts.append(escape_markdown(settings))
        items.append(f"{_link(sample.file)}: {'; '.join(parts)}")
    yield _bullets(items)


def _comfyui_section(selection: Selection, graph: Graph | None) -> Iterator[str]:
    nodes = selection.model.family.comfyui_nodes
    if not (graph and nodes):
        return
    yield "## In ComfyUI"
    yield f"Open {_link(workflow_file(selection))}, which has the settings above. It loads these files:"
    yield _bullets([f"{_file_link(file)} from {inline_code(f'models/{file.folder}')}" for file in graph.files])
    if any(file.name.endswith(".gguf") for file in graph.files):
        yield "The .gguf files need the extension ComfyUI-GGUF."
    boundary = selection.model.family.boundary(selection.model)
    if boundary and len(selection.model.transformers) > 1:
        yield (
            f"The high-noise expert takes the steps whose sigma is {boundary:g} or more. If you change the steps or "
            "the shift, change its number of steps to match."
        )
    if nodes.remark:
        yield nodes.remark


def _fvflow_section(selection: Selection) -> Iterator[str]:
    if selection.is_lora:
        loras = " ".join(f"--lora {selection.file_name(snapshot)}" for snapshot in selection.snapshots)
        control = " --control FILE" if selection.metadata.control else ""
        yield "## In fvflow"
        yield f'```text\nfvflow generate --model-path BASE {loras}{control} --prompt "..." --output-dir videos\n```'


def _one_line(text: str) -> str:
    return storable(" ".join(text.split()))


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _link(file: str) -> str:
    return f"[{inline_code(file)}]({quote(file)})"


def _file_link(file: ComfyFile) -> str:
    return f"[{inline_code(file.name)}]({file.url})" if file.url else inline_code(file.name)

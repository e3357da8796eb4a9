"""Builds the ComfyUI workflow that samples the shared weights as their samples were sampled."""

import re
from itertools import groupby
from typing import NamedTuple

from fastvideo_core.files.locations import name_of
from fastvideo_core.models.comfyui import ComfyFile, FamilyNodes, Graph, Output
from fastvideo_core.models.conditions import LAST_FRAME
from fastvideo_core.models.lora.experts import EXPERTS
from fastvideo_core.models.lora.files import hub_download_url
from fastvideo_core.models.model import Model
from fastvideo_core.models.places import shared_name
from fastvideo_core.sampling.record import ExtraLora, SamplingRecord
from fastvideo_core.sharing.selection import Selection

_SAMPLERS = {
    "unipc": "uni_pc_bh2",
    "dpm++": "dpmpp_2m",
    "euler": "euler",
    "multistep": "dpmpp_2m",
    "scheduler": "uni_pc_bh2",
    "student": "lcm",  # which adds fresh noise after each step
}
_DEFAULT_SEED = 42
_MAX_SEED = 2**53  # the editor's numbers are exact below this
_PROMPT_SYNTAX = re.compile(r"[(){}]")  # ComfyUI reads (word:1.2) as a weight, and {this|that} as a random choice


class Stage(NamedTuple):
    """The steps that one transformer takes."""

    component: str
    steps: int


def sampling_stages(model: Model, record: SamplingRecord) -> list[Stage]:
    """Divide a video's steps between the experts, at the noise level where the model's authors switch."""
    levels = record.sigmas or model.family.noise_levels(model, record.steps, record.flow_shift or 1, record.solver)
    return [Stage(component, len(list(group))) for component, group in groupby(levels, model.expert_at)]


def sampler_name(record: SamplingRecord, steps: int) -> str:
    """Name ComfyUI's nearest sampler. Its UniPC fails on one step, which is an Euler step in any case."""
    return "euler" if steps == 1 and record.solver != "student" else _SAMPLERS[record.solver]


def extra_lora_file(lora: ExtraLora) -> ComfyFile:
    return ComfyFile(name_of(lora.name), "loras", hub_download_url(lora.name))


def build_workflow(selection: Selection, record: SamplingRecord) -> Graph | None:
    """Return the workflow, or None if ComfyUI cannot run these weights."""
    model = selection.model
    nodes_class = model.family.comfyui_nodes
    if nodes_class is None or not (selection.is_lora or nodes_class.loads_fine_tunes):
        return None
    if selection.metadata.control:  # without its control, a workflow would sample the weights wrongly
        return None
    if "text_encoder" not in model.family.published_model(model).files:  # this version's files are unknown
        return None
    graph = Graph()
    nodes = nodes_class(graph, model.geometry, _model_files(selection), record.keyframes)
    stages = sampling_stages(model, record)
    transformers = [_transformer(selection, record, nodes, stage.component) for stage in stages]

    clip = nodes.text_encoder()
    prompt = record.prompt or selection.metadata.trigger_word or ""
    positive = graph.add("CLIPTextEncode", "CONDITIONING", _as_plain_text(prompt), title="Prompt", clip=clip)
    negative_prompt = _as_plain_text(record.negative_prompt)
    negative = graph.add("CLIPTextEncode", "CONDITIONING", negative_prompt, title="Negative prompt", clip=clip)
    positive, negative, latent = nodes.sampler_inputs(positive, negative, record.window, _count_images(model, record))

    seed = record.seed if record.seed is not None and 0 <= record.seed < _MAX_SEED else _DEFAULT_SEED
    noise = graph.add("RandomNoise", "NOISE", seed, "randomize")
    stage_sigmas = _sigmas_of_stages(record, nodes, transformers[0], stages)
    for stage, transformer, sigmas in zip(stages, transformers, stage_sigmas, strict=True):
        if stage is not stages[0]:
            noise = graph.add("DisableNoise", "NOISE")
        scale = record.low_noise_guidance if stage.component == "transformer_2" else record.guidance
        if record.guidance <= 1:  # fvflow then samples without guidance
            scale = 1
        guider = graph.add("CFGGuider", "GUIDER", scale, model=transformer, positive=positive, negative=negative)
        inputs = {"noise": noise, "guider": guider, "sampler": _sampler(selection, record, graph, stage)}
        latent, _ = graph.add_with_outputs(
            "SamplerCustomAdvanced", ["LATENT", "LATENT"], title="", **inputs, sigmas=sigmas, latent_image=latent
        )
    video = nodes.video(latent, record.fps)
    graph.add_with_outputs("SaveVideo", [], f"video/{selection.stem}", "auto", "auto", video=video)
    return graph


def _model_files(selection: Selection) -> dict[str, ComfyFile]:
    """Name the file of each component: the shared one, the one that was trained from, or ComfyUI's usual one."""
    model = selection.model
    files = dict(model.family.published_model(model).files)
    base_name = name_of(shared_name(selection.metadata.base_model or "model")).partition("@")[0]
    for component in model.transformers:  # ComfyUI has no file of a model that was never published
        files.setdefault(component, ComfyFile(f"{base_name}.safetensors", "diffusion_models"))
    formats = model.family.single_files
    for component, paths in selection.base_files.items():
        if component == "text_encoder" and formats and not formats.tokenizer_files(paths[0]):
            continue  # ComfyUI's own loader reads only a text encoder that holds its vocabulary
        if component in files and files[component].name != paths[0].name:
            files[component] = ComfyFile(paths[0].name, files[component].folder)
    if not selection.is_lora:
        for snapshot in selection.snapshots:
            files[snapshot.component] = ComfyFile(selection.file_name(snapshot), "diffusion_models")
    return files


def _transformer(selection: Selection, record: SamplingRecord, nodes: FamilyNodes, component: str) -> Output:
    """Load one transformer with its LoRAs, and give it the shift."""
    transformers = selection.model.transformers
    loras = []
    for snapshot in selection.snapshots:
        if selection.is_lora and snapshot.component == component:
            loras.append((ComfyFile(selection.file_name(snapshot), "loras"), 1.0))
    for lora in record.extra_loras:
        if len(transformers) == 1 or lora.expert in (None, EXPERTS[transformers.index(component)]):
            loras.append((extra_lora_file(lora), lora.strength))
    transformer = nodes.transformer(component)
    for file, strength in loras:
        transformer = nodes.graph.add("LoraLoaderModelOnly", "MODEL", file, strength, model=transformer)
    return nodes.with_shift(transformer, record.flow_shift) if record.flow_shift else transformer


def _sigmas_of_stages(
    record: SamplingRecord, nodes: FamilyNodes, transformer: Output, stages: list[Stage]
) -> list[Output]:
    graph = nodes.graph
    if record.flow_shift:
        sigmas = nodes.sigmas(transformer, record.steps, record.flow_shift)
    else:
        levels = ", ".join(f"{sigma:.6f}" for sigma in record.sigmas)  # the node cannot read an exponent
        sigmas = graph.add("ManualSigmas", "SIGMAS", f"{levels}, 0")
    if len(stages) == 1:
        return [sigmas]
    title = "Steps of the high-noise expert"
    return graph.add_with_outputs("SplitSigmas", ["SIGMAS", "SIGMAS"], stages[0].steps, title=title, sigmas=sigmas)


def _sampler(selection: Selection, record: SamplingRecord, graph: Graph, stage: Stage) -> Output:
    if selection.student and selection.student.block_frames:
        return graph.add("SamplerARVideo", "SAMPLER", selection.student.block_frames)
    return graph.add("KSamplerSelect", "SAMPLER", sampler_name(record, stage.steps))


def _count_images(model: Model, record: SamplingRecord) -> int:
    if not record.image_source or record.has_only_keyframes:
        return 0
    return 2 if model.geometry.conditions.requires(LAST_FRAME) else 1


def _as_plain_text(prompt: str) -> str:
    return _PROMPT_SYNTAX.sub(r"\\\g<0>", prompt)

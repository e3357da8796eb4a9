"""`fvflow generate`: videos from prompts. File names hold the video's key, so no video is replaced or made twice."""

import json
import logging
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import BaseModel

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.command_settings import GenerationSettings
from fastvideo_core.evaluation.output_folders import HIDDEN_STORE, KEY_IN_NAME, prune_hidden_store, refusing_unwritable
from fastvideo_core.executor import Executor
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.lora.adding import other_base_warnings, with_loras
from fastvideo_core.models.lora.files import open_loras
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import at_sparsity
from fastvideo_core.sampling.draft import DraftMeasurement
from fastvideo_core.sampling.draft_requests import Drafts
from fastvideo_core.sampling.origins import open_trained
from fastvideo_core.sampling.prompts import prompt_cases
from fastvideo_core.sampling.results import ScoredVideo, describe_metrics, mean_metrics, video_metrics, videos_panel
from fastvideo_core.sampling.row_checks import check_video_count
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore, key_of_video, reproduction_settings
from fastvideo_core.summary import Block, Panel, Summary
from fastvideo_core.training.chosen_step import exports_by_step, read_chosen_step, run_folders

log = logging.getLogger(__name__)

_MAX_NAME_LENGTH = 40


class GeneratedVideo(BaseModel, frozen=True):
    video: str  # the location of the mp4
    settings: str  # the location of the .json with its settings
    prompt: str
    seed: int
    reused: bool  # whether it was there already
    beside_control: str | None = None  # the location of an mp4 that shows the video beside its control
    draft: bool = False
    metrics: dict[str, float] = {}  # those of --metrics


class GenerationSummary(Summary):
    """The videos of a request, prompt by prompt and then seed by seed."""

    videos: list[GeneratedVideo]
    output_dir: str
    metrics: dict[str, float] = {}  # the mean of each of --metrics
    drafts: list[DraftMeasurement] = []  # with --draft, one for each kind of video
    warnings: list[str] = []

    def describe(self) -> Iterator[Block]:
        for video in self.videos:
            yield f"{video.video} (was there already)" if video.reused else video.video
            if video.beside_control:
                yield video.beside_control
        yield from map(str, self.drafts)
        yield from describe_metrics(self.metrics)

    def panels(self) -> Iterator[Panel]:
        shown = {"video", "beside_control", "draft"}
        videos = [ScoredVideo(caption=video.prompt, **video.model_dump(include=shown)) for video in self.videos]
        yield videos_panel(videos, self.output_dir)


@dataclass(frozen=True)
class GenerationPlan:
    settings: GenerationSettings
    model: Model  # with its LoRAs
    store: VideoStore
    drafts: Drafts
    full_requests: list[VideoRequest]  # before `drafts` is applied, and without file names
    requests: list[VideoRequest]  # each label is the stem of the video's file names
    pending: list[VideoRequest]  # those that still need work
    existing_files: frozenset[str]  # the files of the output folder at the start

    def was_there(self, request: VideoRequest) -> bool:
        return f"{request.label}.mp4" in self.existing_files


def generate_prompts(settings: GenerationSettings, executor: Executor) -> GenerationSummary:
    return generate_planned(executor.step("plan videos", lambda: plan_generation(settings)), executor)


def generate_planned(plan: GenerationPlan, executor: Executor) -> GenerationSummary:
    """Generate the plan's pending videos, each with a .json of its settings."""

    def write_settings(request: VideoRequest) -> None:
        if not plan.was_there(request):
            _write_settings(plan, request)

    probes = plan.drafts.unmeasured_probes
    with executor.pool(video_workers(plan.store, [*plan.pending, *probes]), len(plan.pending)) as pool:
        plan.drafts.measure(pool, "generate")
        if probes:
            plan = _plan_files(plan.settings, plan.model, plan.store, plan.drafts, plan.full_requests)
        make_videos(pool, plan.pending, "generate", write_settings)
    videos = [_generated_video(plan, request) for request in plan.requests]
    prune_hidden_store(plan.settings.output_dir, [*plan.requests, *plan.full_requests])
    return GenerationSummary(
        videos=videos,
        output_dir=plan.settings.output_dir,
        metrics=mean_metrics(video.metrics for video in videos),
        drafts=plan.drafts.measurements,
        warnings=other_base_warnings(plan.model, plan.settings.cache),
    )


def _generated_video(plan: GenerationPlan, request: VideoRequest) -> GeneratedVideo:
    store = plan.store
    values = store.values(request, store.record(request)) if store.user_metrics else {}
    assert request.case.seed is not None
    return GeneratedVideo(
        video=store.mp4(request),
        settings=join(plan.settings.output_dir, f"{request.label}.json"),
        prompt=request.case.caption,
        seed=request.case.seed,
        reused=plan.was_there(request),
        beside_control=store.mp4_beside_control(request),
        draft=bool(request.draft_steps),
        metrics=video_metrics(values, store.user_metrics),
    )


def plan_generation(settings: GenerationSettings) -> GenerationPlan:
    settings = GenerationSettings.extract_from(settings)
    model = open_trained(settings.model_path, settings.cache)
    if model.metadata or model.loras:
        _point_out_chosen_step(settings.model_path)
    model = with_loras(model, open_loras(settings.lora, settings.cache), settings.cache)
    model = at_sparsity(model, settings.VSA_sparsity).with_audio(settings.with_audio)
    for lora in model.loras:
        log.info("%s changes %s.", lora.name, " and ".join(lora.components(model.transformers)))
    prompts = prompt_cases(settings, model)
    check_video_count(len(prompts) * settings.num_videos)
    store = VideoStore.of(settings, join(settings.output_dir, HIDDEN_STORE), required={})
    weights_hash = model.weights_key()
    by_key = dict[str, VideoRequest]()
    for prompt in prompts:
        first_seed = settings.seed if prompt.seed is None else prompt.seed
        words = "-".join(re.findall(r"[^\W_]+", prompt.caption.lower()))[:_MAX_NAME_LENGTH].strip("-") or "video"
        for seed in range(first_seed, first_seed + settings.num_videos):
            case = replace(prompt, seed=seed)
            key = key_of_video(settings, model, weights_hash, case)
            by_key.setdefault(key, VideoRequest(key, f"{words}-{seed}", settings, model, case))
    full_requests = list(by_key.values())
    with refusing_unwritable(settings.output_dir):
        drafts = Drafts.of(store, full_requests if settings.draft else [])
    return _plan_files(settings, model, store, drafts, full_requests)


def _point_out_chosen_step(run: str) -> None:
    """A run's folder stands for its last step. Say so if `compare` or the user chose another, which `export` takes."""
    chosen = read_chosen_step(run, by_user=True, must_be_current=False)
    chosen = chosen or read_chosen_step(run, must_be_current=False)
    if not chosen:
        return
    experts = list(zip(map(exports_by_step, run_folders(run)), chosen, strict=False))
    if all(step == max(exports) for exports, step in experts):
        return
    snapshots = [shlex.quote(exports[step][0]) for exports, step in experts]
    flags = f"--model-path {snapshots[0]}"
    if len(snapshots) > 1:
        flags = f"the base model, with --lora {' --lora '.join(snapshots)}"
    log.warning("This samples the run's last step. For its chosen step, %s, give %s.", chosen, flags)


def _plan_files(
    settings: GenerationSettings, model: Model, store: VideoStore, drafts: Drafts, full_requests: list[VideoRequest]
) -> GenerationPlan:
    """Name each video's files, and find the videos that still need work."""
    requests = []
    for request in map(drafts.applied_to, full_requests):
        stem = f"{request.label}-draft" if request.draft_steps else request.label
        name = f"{stem}-{request.key[:KEY_IN_NAME]}"
        requests.append(replace(request, label=name, mp4=join(settings.output_dir, f"{name}.mp4")))
    with refusing_unwritable(settings.output_dir):
        existing_files = frozenset(Storage(settings.output_dir).children())
        pending = store.incomplete(requests)
        plan = GenerationPlan(settings, model, store, drafts, full_requests, requests, pending, existing_files)
        _prepare_folder(plan)
    return plan


def _write_settings(plan: GenerationPlan, request: VideoRequest) -> None:
    record = plan.store.record(request)
    settings = reproduction_settings(plan.settings, plan.model, request.case)
    settings["vae_tiling"] = plan.settings.vae_tiling or bool(record and record.tiled)
    if request.draft_steps:
        settings["draft"] = True
    text = json.dumps(settings, indent=2, ensure_ascii=False)
    Storage(plan.settings.output_dir).write(f"{request.label}.json", text.encode(errors="backslashreplace"))


def _prepare_folder(plan: GenerationPlan) -> None:
    """Check that the videos can be written, before any weights load. Also rewrite any video's missing .json."""
    storage = Storage(plan.settings.output_dir)
    for request in plan.requests:
        has_settings = f"{request.label}.json" in plan.existing_files
        if plan.was_there(request) and not has_settings:
            _write_settings(plan, request)
        elif has_settings and not plan.was_there(request):
            _check_settings_are_ours(storage, request)
    if plan.pending:
        probe = f".fvflow-{secrets.token_hex(8)}"
        storage.write(probe, b"?")
        storage.delete(probe)


def _check_settings_are_ours(storage: Storage, request: VideoRequest) -> None:
    """Refuse to overwrite a .json, unless fvflow wrote it for a video that has since been deleted."""
    name = f"{request.label}.json"
    expected_fields = {*reproduction_settings(request.settings, request.model, request.case), "vae_tiling"}
    optional_fields = {"solver", "draft"}
    with suppress(ValueError):
        stored = json.loads(storage.read(name))
        if isinstance(stored, dict) and stored.keys() - optional_fields == expected_fields - optional_fields:
            return
    raise RequestError(
        f"{join(storage.root, name)} was not written by fvflow, and is never overwritten. Move it, or choose another "
        "--output-dir."
    )

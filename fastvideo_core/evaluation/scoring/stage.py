"""The stage of `fvflow evaluate`: sample any models, compute the features that are not stored, and write the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fastvideo_core.config.settings import flag
from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.output_folders import (
    EVALUATION_FILE,
    EVALUATION_STORE,
    check_result_folder,
    refusing_unwritable,
)
from fastvideo_core.evaluation.scoring import tables, vbench
from fastvideo_core.evaluation.scoring.jobs import measure_videos
from fastvideo_core.evaluation.scoring.metrics import user_metrics_of
from fastvideo_core.evaluation.scoring.results import ScoredSets, results_of
from fastvideo_core.evaluation.scoring.sampling import open_source, plan_videos, shared_prompts
from fastvideo_core.evaluation.scoring.settings import EvaluationSettings
from fastvideo_core.evaluation.scoring.sources import find_sources
from fastvideo_core.evaluation.scoring.summary import EvaluationSummary
from fastvideo_core.evaluation.scoring.video_sets import VideoSet, read_input_set, set_of_entries
from fastvideo_core.executor import Executor
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.listing import stat
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.entry import Entry
from fastvideo_core.measures.features import FeatureStore
from fastvideo_core.models.lora.adding import other_base_warnings
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_settings import PromptSettings
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore

# The settings of sampling that also apply to videos that exist already.
_WITHOUT_MODELS = ("cache_dir", "charset", "fps", "metrics", "prompt", "video_store")


@dataclass(frozen=True)
class EvaluationPlan:
    names: list[str]  # of all sets, in order
    inputs: dict[str, VideoSet]
    requests: dict[str, list[VideoRequest]]  # by the name of each model's set
    references: VideoSet | None
    user_metrics: list[str]
    videos: VideoStore
    features: FeatureStore
    warnings: list[str]


def evaluate_sets(settings: EvaluationSettings, executor: Executor) -> EvaluationSummary:
    settings = EvaluationSettings.extract_from(settings)
    plan = executor.step("plan evaluation", lambda: _plan(settings))
    requests = [request for of_model in plan.requests.values() for request in of_model]
    pending = plan.videos.incomplete(requests)
    with executor.pool(video_workers(plan.videos, pending)) as pool:
        generated = make_videos(pool, pending, "generate")
    sets = executor.step("list videos", lambda: [_video_set(name, plan, settings) for name in plan.names])
    rejections, decoded = measure_videos(
        sets, plan.references, plan.features, plan.user_metrics, settings.cache, executor
    )
    sets = [each.without(rejections) for each in sets]
    references = plan.references.without(rejections) if plan.references else None
    results = executor.step("score videos", lambda: results_of(sets, references, plan.features, plan.user_metrics))
    summary = EvaluationSummary(
        metrics=results.sets[-1].metrics,
        sets=results.sets,
        differences=results.differences,
        not_measured=results.not_measured,
        diversity_within_prompts=results.diversity_within_prompts,
        references=len(references.videos) if references else 0,
        models={setting: model.name for setting, model in plan.features.models.items()},
        generated=generated,
        reused=len({request.key for request in requests}) - generated,
        decoded=decoded,
        warnings=[*plan.warnings, *results.warnings],
        features=plan.features.root,
        output_dir=settings.output_dir,
        report=join(settings.output_dir, "report.html"),
    )
    return executor.step("write tables", lambda: _write(summary, results, sets, settings))


def _plan(settings: EvaluationSettings) -> EvaluationPlan:
    """Check the whole request before any model is downloaded or any worker starts."""
    user_metrics = user_metrics_of(settings)
    with refusing_unwritable(settings.output_dir):
        check_result_folder(settings.output_dir, "evaluate", EVALUATION_STORE, EVALUATION_FILE)
    sources = find_sources(settings)
    models = {source.name: open_source(source, settings) for source in sources if source.kind != "input"}
    if not models:
        _check_needs_no_model(settings)
    inputs = {}
    for source in sources:
        if source.kind == "input":
            inputs[source.name] = _with_captions(read_input_set(source.name, source.locations, settings), settings)
    references = read_input_set("--reference", settings.reference, settings) if settings.reference else None
    existing = [video for each in (*inputs.values(), references) if each for video in each.videos]
    if settings.fps and not models and not any(video.clip.file.pictures for video in existing):
        raise RequestError("--fps is for sampled videos and folders of frames, and these have rates. Leave it out.")
    requests = plan_videos(settings, models, list(inputs.values()), references)
    store = settings.video_store or join(settings.output_dir, EVALUATION_STORE)
    with refusing_unwritable(settings.output_dir):
        # Writing a first file tests the folder, and lets each worker check that it sees the same one.
        Storage(store).write("features/README.txt", b"Features of videos, by their content. This is a cache.\n")
    features = FeatureStore.open(join(store, "features"), settings, settings.cache)
    names = [source.name for source in sources]
    warnings = [warning for model in models.values() for warning in other_base_warnings(model, settings.cache)]
    videos = VideoStore(store, {}, {})
    return EvaluationPlan(names, inputs, requests, references, user_metrics, videos, features, warnings)


def _check_needs_no_model(settings: EvaluationSettings) -> None:
    fields = EvaluationSettings.model_fields
    for name in (*PromptSettings.model_fields, "num_videos"):
        if name not in _WITHOUT_MODELS and getattr(settings, name) != fields[name].default:
            raise RequestError(f"{flag(name)} is for sampling a model, and only videos are given. Leave it out.")
    if len(settings.prompt) > 1:
        raise RequestError("Videos that exist take one --prompt for all. Put each one's in a .txt beside it instead.")


def _with_captions(videos: VideoSet, settings: EvaluationSettings) -> VideoSet:
    """Caption the videos that have no caption: with a single --prompt, or with --vbench by their names."""
    if len(settings.prompt) == 1:
        captioned = [replace(video, caption=video.caption or settings.prompt[0]) for video in videos.videos]
        videos = replace(videos, videos=captioned)
    if settings.vbench:
        vbench.check_can_write(videos)
        videos = vbench.with_prompts_from_names(videos)
    return videos


def _video_set(name: str, plan: EvaluationPlan, settings: EvaluationSettings) -> VideoSet:
    """Return a set. A model's videos are measured as mp4 files, just as anybody else's are."""
    if name in plan.inputs:
        return plan.inputs[name]
    requests = {plan.videos.mp4(request): request for request in plan.requests[name]}
    entries = concurrently(lambda mp4: Entry(mp4, (requests[mp4].case.caption,), stat(mp4)), list(requests))
    found = set_of_entries(name, entries, settings)
    prompts = shared_prompts(settings, [request.case for request in next(iter(plan.requests.values()))])
    videos = [replace(video, shared_prompt=prompts.get(requests[video.name].case.number, "")) for video in found.videos]
    return replace(found, videos=videos)


def _write(
    summary: EvaluationSummary, results: ScoredSets, sets: Sequence[VideoSet], settings: EvaluationSettings
) -> EvaluationSummary:
    """Add any scores from VBench's tool to the summary, and write it with its tables."""
    folders = [vbench.VBenchFolder(settings.output_dir, each) for each in sets]
    set_results = []
    warnings = list(summary.warnings)
    for result, folder in zip(summary.sets, folders, strict=True):
        scores = folder.scores()
        command = folder.command() if settings.vbench else None
        set_results.append(result.model_copy(update={"vbench": scores, "vbench_command": command}))
        if not scores and folder.has_outdated_scores():
            warnings.append(f"VBench scored other videos of {result.name}. Give --vbench, and run its tool again.")
    summary = summary.model_copy(update={"sets": set_results, "warnings": warnings})
    texts = {
        EVALUATION_FILE: summary.model_dump_json(indent=2),  # first, since it marks the folder as ours
        "table.tex": tables.latex_table(summary),
        "table.md": tables.markdown_table(summary),
        "videos.csv": tables.video_table(results.videos),
    }
    for name, text in texts.items():
        Storage(settings.output_dir).write(name, text.encode(errors="backslashreplace"))
    if settings.vbench:
        for folder in folders:
            folder.write(settings.cache)
    return summary

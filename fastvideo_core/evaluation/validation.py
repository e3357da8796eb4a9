"""`fvflow validate`: generates videos, scores each against its reference, and gates on the mean SSIM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.output_folders import (
    BASE_FOLDER,
    HIDDEN_STORE,
    claim_folder,
    prune_hidden_store,
    video_digest,
    write_scores,
)
from fastvideo_core.executor import Executor, Pool
from fastvideo_core.files.locations import join, name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import Model
from fastvideo_core.models.vsa.sparsity import at_sparsity
from fastvideo_core.sampling.case_planner import plan_cases, planned_like
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.metrics import REFERENCE_METRICS
from fastvideo_core.sampling.origins import Origins, open_trained
from fastvideo_core.sampling.results import ValidationSummary, VideoResult, gate_videos, mean_metrics, video_metrics
from fastvideo_core.sampling.row_checks import check_student_settings, trigger_word_of
from fastvideo_core.sampling.schedule import Student
from fastvideo_core.sampling.video_jobs import make_videos, video_workers
from fastvideo_core.sampling.video_settings import ValidationSettings
from fastvideo_core.sampling.video_store import VideoRecord, VideoRequest, VideoStore, key_of_reference, key_of_video

if TYPE_CHECKING:
    from fastvideo_core.sampling.video_worker import VideoWorker


@dataclass(frozen=True)
class ValidationPlan:
    settings: ValidationSettings
    store: VideoStore
    requests: list[VideoRequest]
    base_requests: list[VideoRequest]  # for comparison, those of the model that this one was trained from
    pending: list[VideoRequest]  # the requests of both lists that still need work


def validate_model(settings: ValidationSettings, executor: Executor) -> ValidationSummary:
    """Score the videos and write ssim.json, whether or not the gate passes."""
    settings = ValidationSettings.extract_from(settings)
    model = executor.step("download model", lambda: open_trained(settings.model_path, settings.cache))
    plan = executor.step("plan validation", lambda: plan_validation(settings, model))
    with executor.pool(video_workers(plan.store, plan.pending)) as pool:
        videos, base_videos = score_videos(plan, pool)
    prune_hidden_store(settings.output_dir, [*plan.requests, *plan.base_requests])
    checksum = model.metadata.weights_checksum
    return executor.step("gate", lambda: finish_validation(settings, videos, base_videos, checksum))


def plan_validation(settings: ValidationSettings, model: Model) -> ValidationPlan:
    """Plan the videos of the model and, if asked, of its base model. Clear earlier results from their folders."""
    model = at_sparsity(model, settings.VSA_sparsity).with_audio_as_trained(settings.with_audio)
    student = Student.of(model)
    if student and not settings.compare_with_base:
        check_student_settings(settings, model, student)
    cases = plan_cases(settings, model)
    base_requests = _requests_of_base(settings, model, cases) if settings.compare_with_base else []
    requests = _requests(settings, model, cases, "video")
    has_references = any(request.reference_key for request in requests)
    default_root = join(settings.output_dir, HIDDEN_STORE)
    store = VideoStore.of(settings, default_root, REFERENCE_METRICS, has_references=has_references)
    claim_folder(settings.output_dir, cases, [request.case for request in base_requests])
    return ValidationPlan(settings, store, requests, base_requests, store.incomplete([*requests, *base_requests]))


def _requests(settings: ValidationSettings, model: Model, cases: Sequence[Case], label: str) -> list[VideoRequest]:
    weights_hash = model.weights_key()
    requests = []
    for case in cases:
        key = key_of_video(settings, model, weights_hash, case)
        reference_key = key_of_reference(settings, case)
        requests.append(VideoRequest(key, f"{label} {case.number}", settings, model, case, reference_key))
    return requests


def _requests_of_base(settings: ValidationSettings, model: Model, cases: Sequence[Case]) -> list[VideoRequest]:
    """Request the cases that have references from the model that this one was trained from."""
    if not model.metadata.base_model:
        raise RequestError(
            f"{model.name} is no export of `fvflow train`, so it has no base. Leave out --compare-with-base."
        )
    referenced = {case.number for case in cases if case.reference}
    if not referenced:
        return []
    remedy = "repeat its `fvflow train` command with that --model-path. Or leave out --compare-with-base"
    base = Origins.of(model, settings.cache).base(remedy).with_audio(model.uses_audio)
    settings = settings.model_copy(update={"model_path": base.name, "min_ssim": None})
    base_cases = plan_cases(settings, planned_like(base, model, trigger_word_of(model)))
    return _requests(settings, base, [case for case in base_cases if case.number in referenced], "base video")


def score_videos(plan: ValidationPlan, pool: Pool["VideoWorker"]) -> tuple[list[VideoResult], list[VideoResult]]:
    """Return the results of the model and of its base model. Each video appears in the output folder once made."""
    base_labels = {request.label for request in plan.base_requests}
    results = dict[str, VideoResult]()

    def publish(request: VideoRequest) -> None:
        output_dir = plan.settings.output_dir
        folder = join(output_dir, BASE_FOLDER) if request.label in base_labels else output_dir
        results[request.label] = _copy_from_store(plan.store, request, folder)

    make_videos(pool, plan.pending, "validate", publish)
    for request in (*plan.requests, *plan.base_requests):
        if request.label not in results:
            publish(request)
    videos = [results[request.label] for request in plan.requests]
    return videos, [results[request.label] for request in plan.base_requests]


def _copy_from_store(store: VideoStore, request: VideoRequest, folder: str) -> VideoResult:
    """Copy a stored video into the output folder under its case's number, and return its result."""
    stem = f"video_{request.case.number}"
    copies = {"video": (store.mp4(request), f"{stem}.mp4")}
    if beside_reference := store.mp4_beside_reference(request):
        copies["beside_reference"] = (beside_reference, f"{stem}_beside_reference.mp4")
    if beside_control := store.mp4_beside_control(request):
        copies["beside_control"] = (beside_control, f"{stem}_beside_control.mp4")
    storage = Storage(folder)
    fields: dict[str, Any] = {"sha256": {}}
    for field, (source, name) in copies.items():
        storage.write(name, store.storage.read(name_of(source)))
        fields[field] = join(folder, name)
        fields["sha256"][name] = video_digest(storage, name)
    record = store.record(request) or VideoRecord()
    values = store.values(request, record)
    if store.user_metrics:
        fields["metrics"] = video_metrics(values, store.user_metrics)
    return VideoResult.of(request.case, values, **fields, tiled=record.tiled, variants=record.variants)


def finish_validation(
    settings: ValidationSettings,
    videos: Sequence[VideoResult],
    base_videos: Sequence[VideoResult],
    weights_checksum: int | list[int] | None = None,
) -> ValidationSummary:
    """Apply the gate and write ssim.json, whether or not the gate passes."""
    base = gate_videos(base_videos, min_ssim=None)
    if base_videos:
        write_scores(join(settings.output_dir, BASE_FOLDER), base.model_dump())
    base_scores = {name_of(video.video): {"base_ssim_mean": video.ssim_mean} for video in base_videos}
    videos = [video.model_copy(update=base_scores.get(name_of(video.video))) for video in videos]
    summary = ValidationSummary(
        **dict(gate_videos(videos, settings.min_ssim)),
        output_dir=settings.output_dir,
        base_ssim_mean=base.ssim_mean,
        metrics=mean_metrics(video.metrics or {} for video in videos),
        weights_checksum=weights_checksum,
    )
    write_scores(settings.output_dir, summary.model_dump())
    return summary

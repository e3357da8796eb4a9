"""The worker that generates videos. For each request it samples, decodes and measures whatever the store lacks."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fastvideo_core.errors import RequestError
from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.frames import Pixels
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.models.audio import join_audio, split_audio
from fastvideo_core.models.devices import device_name, is_out_of_memory, release_memory
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.draft import MIN_PSNR, DraftMeasurement, measure_drafts, psnr_of
from fastvideo_core.sampling.metrics import MeasuredVideo, compute_feature
from fastvideo_core.sampling.sampler import (
    Sampler,
    check_finite,
    generated_frames,
    write_beside_control,
    write_beside_reference,
    write_mp4,
)
from fastvideo_core.sampling.ssim import read_video_file
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.sampling.video_store import VideoRecord, VideoRequest, VideoStore

log = logging.getLogger(__name__)


class VideoWorker:
    """Completes video requests in a store. The `cases` are divided among `workers` such workers.

    If there is a `base` model, its encoders and its VAE serve all models, and stay loaded between them.
    """

    def __init__(self, store: VideoStore, cases: Sequence[Case], base: Model | None = None, workers: int = 1) -> None:
        self._store = store
        self._cases = cases
        self._base = base
        self._workers = workers
        self._sampler: Sampler | None = None

    def sampler(self, settings: SamplingSettings, model: Model) -> Sampler:
        """Return a sampler for the model, keeping whatever is loaded and can be reused."""
        if self._sampler and not self._base and not self._sampler.has_weights_of(model):
            self._sampler = None
            release_memory()
        if self._sampler is None:
            self._sampler = Sampler(settings, self._base or model, self._cases, self._workers)
        self._sampler.change_to(settings, model)
        return self._sampler

    def complete(self, request: VideoRequest) -> bool:
        """Store what the request lacks, and say whether the video had to be sampled."""
        store = self._store
        record = store.record(request)
        has_latents = record is not None and store.has_latents(request)
        record = record or VideoRecord()
        if not has_latents and self._can_measure_on_mp4(request, record):
            self._measure(request, record, self._read_mp4(request))
            return False
        with _within_memory(request.case):
            if not has_latents:
                self._sample(request, record)
            video = self._render(request, record)
        self._measure(request, record, video)
        return not has_latents

    def measure_drafts(self, probes: Sequence[VideoRequest]) -> DraftMeasurement:
        """Measure drafts against these full videos. All latents go to the store, so none is ever sampled twice."""
        full_frames = dict[str, Pixels]()

        def lowest_psnr(draft_steps: int) -> float:
            values = []
            for probe in probes:
                if probe.key not in full_frames:
                    full_frames[probe.key] = self._generated_frames(probe)
                values.append(psnr_of(self._generated_frames(probe.as_draft(draft_steps)), full_frames[probe.key]))
                if values[-1] < MIN_PSNR:  # the other videos cannot change the outcome
                    break
            return min(values)

        return measure_drafts(probes[0].case.steps, len(probes), lowest_psnr)

    def _generated_frames(self, request: VideoRequest) -> Pixels:
        """Decode the frames that the model was not given, and write no mp4. Sample the latents if they are missing."""
        record = self._store.record(request)
        with _within_memory(request.case):
            if record is None or not self._store.has_latents(request):
                record = record or VideoRecord()
                self._sample(request, record)
            video = self._decode(request, record)
        return video.frames[video.generated]

    def _sample(self, request: VideoRequest, record: VideoRecord) -> None:
        sampler = self.sampler(request.settings, request.model)
        started = time.perf_counter()
        latents = sampler.latents(request.case, request.draft_steps).float().cpu()
        record.seconds = time.perf_counter() - started
        record.device = device_name(sampler.device)
        record.variants = dict(sampler.racer.chosen)
        record.values = {}  # discard earlier values, which came from other latents or from the lossy mp4
        check_finite(request.case, latents)
        video, audio = split_audio(latents, request.case.latent_shape(request.model.geometry))
        self._store.write_latents(request, video.contiguous().numpy(), None if audio is None else audio.numpy())
        self._store.write_record(request, record)

    def _decode(self, request: VideoRequest, record: VideoRecord) -> MeasuredVideo:
        renderer = self.sampler(request.settings, request.model).renderer()
        audio = self._store.audio_latents(request)
        latents = torch.from_numpy(self._store.latents(request))
        latents = join_audio(latents, None if audio is None else torch.from_numpy(audio))
        video, record.tiled = renderer.render(request.case, latents, tiled=record.tiled or request.settings.vae_tiling)
        return video

    def _render(self, request: VideoRequest, record: VideoRecord) -> MeasuredVideo:
        """Decode the stored latents, and write the mp4 files that are not there yet."""
        video = self._decode(request, record)
        mp4 = self._store.mp4(request)
        if not _file_exists(mp4):
            write_mp4(mp4, video.frames, video.fps, video.sound)
        beside_reference = self._store.mp4_beside_reference(request)
        if beside_reference and not _file_exists(beside_reference):
            write_beside_reference(beside_reference, video)
        beside_control = self._store.mp4_beside_control(request)
        if beside_control and not _file_exists(beside_control):
            write_beside_control(beside_control, video)
        return video

    def _measure(self, request: VideoRequest, record: VideoRecord, video: MeasuredVideo) -> None:
        try:
            for name, entry in self._store.missing_values(request, record).items():
                feature = self._store.required.get(name) or self._store.user_metrics[name]
                record.values[entry] = compute_feature(name, feature, video)
        finally:
            self._store.write_record(request, record)

    def _can_measure_on_mp4(self, request: VideoRequest, record: VideoRecord) -> bool:
        """Tell whether only --metrics are missing. A command's own scores are never measured on the lossy mp4."""
        if self._store.needs_latents or request.reference_key or request.case.has_control:
            return False
        missing = self._store.missing_values(request, record)
        return missing.keys().isdisjoint(self._store.required) and _file_exists(self._store.mp4(request))

    def _read_mp4(self, request: VideoRequest) -> MeasuredVideo:
        log.warning("Some videos were stored without their latents, so their metrics are measured on the mp4.")
        with Decoders() as decoders:
            frames = as_pixels(read_video_file(decoders, self._store.mp4(request)))
        case = request.case
        return MeasuredVideo(frames, case.caption, case.window.fps, generated_frames(case, request.model.geometry))


@contextmanager
def _within_memory(case: Case) -> Iterator[None]:
    """Turn running out of memory into a `RequestError`, which is not retried."""
    try:
        yield
        return
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    raise RequestError(
        f"{case.window.frames} frames of {case.window.width}x{case.window.height} do not fit in memory. Lower "
        "--num-frames, --height or --width, or raise --gpus-per-worker if workers share a GPU."
    ) from None


def _file_exists(location: str) -> bool:
    return Storage(parent(location)).size(name_of(location)) is not None

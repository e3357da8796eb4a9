"""One case of a run against the same case of its baseline."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from safetensors.torch import load
from torch import Tensor

from fastvideo_core.downsample import bin_means
from fastvideo_core.evaluation.nightly.evidence import CaseEvidence, NightlyCheck, Outcome, Tolerances
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.pixels import as_pixels
from fastvideo_core.sampling.metrics import motion
from fastvideo_core.sampling.ssim import mean_ssim, read_video_file

_LABEL_TOLERANCE = 0.01  # timesteps come from arithmetic alone
_LOSS_STRETCHES = 5
_LEAST_MOTION = 0.1  # in 8-bit levels; less is the codec's noise


@dataclass(frozen=True)
class CaseWithFiles:
    """One side of a comparison: a case's evidence, and where its files are."""

    case: CaseEvidence
    files: Storage


def distance(tensor: Tensor | None, baseline: Tensor | None) -> float:
    """Return the norm of the difference over the baseline's. What cannot be compared is infinitely far."""
    if tensor is None or baseline is None or tensor.shape != baseline.shape:
        return math.inf
    result = float((tensor.double() - baseline.double()).norm() / baseline.double().norm().clamp(min=1e-12))
    return math.inf if math.isnan(result) else result


class BaselineComparison:
    """The checks of one case against its baseline."""

    def __init__(self, name: str, now: CaseWithFiles, baseline: CaseWithFiles, tolerances: Tolerances) -> None:
        self._name, self._now, self._baseline, self._tolerances = name, now, baseline, tolerances

    def tensors(self) -> Iterator[NightlyCheck]:
        now, baseline, tolerances = self._now.case, self._baseline.case, self._tolerances
        is_same = (now.rows, now.tensors.keys()) == (baseline.rows, baseline.tensors.keys())
        ids = "the same" if now.tensors.keys() == baseline.tensors.keys() else "other"
        yield self._check("rows", is_same, f"{now.rows:,} rows against {baseline.rows:,}, with {ids} ids")
        distances, shifts = defaultdict[str, list[float]](list), []
        for id in now.tensors.keys() & baseline.tensors.keys():
            ours, theirs = (load(side.files.read(side.case.tensors[id])) for side in (self._now, self._baseline))
            for column in ours.keys() | theirs.keys():
                one, other = ours.get(column), theirs.get(column)
                is_alike = one is not None and other is not None and one.shape == other.shape
                if column == "trajectory_timesteps":
                    shifts.append(float((ours[column] - theirs[column]).abs().max()) if is_alike else math.inf)
                elif column == "trajectory_latents" and is_alike:  # or the noise would outweigh the clean state
                    distances[column] += map(distance, ours[column][0], theirs[column][0])
                else:
                    distances[column].append(distance(one, other))
        for column, found in sorted(distances.items()):
            limit = tolerances.trajectories if column == "trajectory_latents" else tolerances.latents
            yield self._at_most(column, "largest distance", max(found), limit)
        if shifts:
            yield self._at_most("trajectory_timesteps", "largest shift of a label", max(shifts), _LABEL_TOLERANCE)

    def loss(self) -> Iterator[NightlyCheck]:
        now, baseline = self._now.case, self._baseline.case
        if now.steps != baseline.steps:
            yield self._check("loss", False, f"{now.steps:,} steps against {baseline.steps:,}")
        elif now.steps:
            pairs = zip(bin_means(now.loss, _LOSS_STRETCHES), bin_means(baseline.loss, _LOSS_STRETCHES), strict=True)
            change = max(abs(ours - theirs) / max(theirs, 1e-12) for ours, theirs in pairs)
            measure = f"ends at {now.final_loss:.4g} against {baseline.final_loss:.4g}; largest relative change"
            yield self._at_most("loss", measure, change, self._tolerances.loss)

    def videos(self, encode: Callable[[Tensor], Tensor]) -> Iterator[NightlyCheck]:
        """Compare the generated videos. `encode` gives the normalised latents of uint8 [T, 3, H, W]."""
        tolerances, videos = self._tolerances, self._now.case.videos
        if videos != self._baseline.case.videos:
            yield self._check("videos", False, "other prompts were generated than for the baseline")
            return
        with Decoders() as decoders:
            for number, video in enumerate(videos):
                ours, theirs = (
                    read_video_file(decoders, join(side.files.root, video.file)) for side in (self._now, self._baseline)
                )
                if ours.shape != theirs.shape:
                    yield self._check(f"video {number}", False, "its size or length is not the baseline's")
                    continue
                ssim = mean_ssim(ours, theirs)
                far = distance(encode(ours), encode(theirs))
                yield self._check(
                    f"video {number}",
                    ssim >= tolerances.video_ssim and far <= tolerances.video_latents,
                    f"SSIM {ssim:.3f} (at least {tolerances.video_ssim:g}), "
                    f"latent distance {far:.3f} (at most {tolerances.video_latents:g})",
                )
                if len(ours) > 1:  # against a calm video, a frozen one has a high SSIM
                    moved = motion(as_pixels(ours))
                    expected = motion(as_pixels(theirs))
                    measure = f"moves {moved:.2f} levels a frame against {expected:.2f}; relative change"
                    change = abs(moved - expected) / max(expected, _LEAST_MOTION)
                    yield self._at_most(f"video {number} motion", measure, change, tolerances.motion)

    def student(self) -> Iterator[NightlyCheck]:
        """Compare the scores alone: two networks that chase each other turn any rounding into other videos."""
        for name, expected in self._baseline.case.student.items():
            found = self._now.case.student[name]
            change, measure = abs(found - expected) / max(abs(expected), 1e-12), f"{found:.3g} against {expected:.3g}"
            yield self._at_most(name, f"{measure}; relative change", change, self._tolerances.student)

    def throughput(self, *, gate: bool) -> Iterator[NightlyCheck]:
        least = 1 - self._tolerances.throughput
        for unit, rate in self._now.case.throughput.items():
            if expected := self._baseline.case.throughput.get(unit):
                finding = f"{rate:.3g} {unit} against {expected:.3g} (at least {least * expected:.3g})"
                yield self._check("throughput", rate >= least * expected, finding, "regressed" if gate else "warning")

    def _at_most(self, subject: str, measure: str, value: float, limit: float) -> NightlyCheck:
        if math.isinf(value):
            return self._check(subject, False, "it is missing, is not finite, or has another shape than the baseline's")
        return self._check(subject, value <= limit, f"{measure} {value:.3g} (at most {limit:g})")

    def _check(self, subject: str, holds: bool, finding: str, otherwise: Outcome = "regressed") -> NightlyCheck:
        return NightlyCheck(case=self._name, subject=subject, outcome="passed" if holds else otherwise, finding=finding)

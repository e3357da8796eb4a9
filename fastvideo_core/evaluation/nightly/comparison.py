"""Checks one case of a nightly regression run against the baseline: its tensors, loss, videos, scores and speed."""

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
from fastvideo_core.sampling.metrics import frame_change
from fastvideo_core.sampling.ssim import mean_ssim, read_video_file

_TIMESTEP_TOLERANCE = 0.01  # timesteps come from arithmetic alone
_LOSS_BINS = 5
_MIN_MOTION = 0.1  # in 8-bit levels; less is the codec's noise


def distance(tensor: Tensor | None, baseline: Tensor | None) -> float:
    """Return |tensor - baseline| / |baseline|, or infinity if a tensor is missing, has another shape or has NaN."""
    if tensor is None or baseline is None or tensor.shape != baseline.shape:
        return math.inf
    result = float((tensor.double() - baseline.double()).norm() / baseline.double().norm().clamp(min=1e-12))
    return math.inf if math.isnan(result) else result


@dataclass(frozen=True)
class BaselineComparison:
    name: str  # of the case
    current: CaseEvidence
    current_files: Storage
    baseline: CaseEvidence
    baseline_files: Storage
    tolerances: Tolerances

    def tensors(self) -> Iterator[NightlyCheck]:
        has_same_ids = self.current.tensors.keys() == self.baseline.tensors.keys()
        ids = "the same" if has_same_ids else "other"
        finding = f"{self.current.rows:,} rows against {self.baseline.rows:,}, with {ids} ids"
        yield self._check("rows", has_same_ids and self.current.rows == self.baseline.rows, finding)
        distances = defaultdict[str, list[float]](list)
        shifts = []
        for id in self.current.tensors.keys() & self.baseline.tensors.keys():
            ours = load(self.current_files.read(self.current.tensors[id]))
            theirs = load(self.baseline_files.read(self.baseline.tensors[id]))
            for column in ours.keys() | theirs.keys():
                has_same_shape = column in ours and column in theirs and ours[column].shape == theirs[column].shape
                if column == "trajectory_timesteps":
                    shifts.append(float((ours[column] - theirs[column]).abs().max()) if has_same_shape else math.inf)
                elif column == "trajectory_latents" and has_same_shape:  # state by state, or the noisy ones dominate
                    distances[column] += map(distance, ours[column][0], theirs[column][0])
                else:
                    distances[column].append(distance(ours.get(column), theirs.get(column)))
        for column, values in sorted(distances.items()):
            limit = self.tolerances.trajectories if column == "trajectory_latents" else self.tolerances.latents
            yield self._at_most(column, "largest distance", max(values), limit)
        if shifts:
            yield self._at_most("trajectory_timesteps", "largest shift of a label", max(shifts), _TIMESTEP_TOLERANCE)

    def loss(self) -> Iterator[NightlyCheck]:
        current = self.current
        baseline = self.baseline
        if current.steps != baseline.steps:
            yield self._check("loss", False, f"{current.steps:,} steps against {baseline.steps:,}")
        elif current.steps:
            pairs = zip(bin_means(current.loss, _LOSS_BINS), bin_means(baseline.loss, _LOSS_BINS), strict=True)
            change = max(abs(ours - theirs) / max(theirs, 1e-12) for ours, theirs in pairs)
            measure = f"ends at {current.final_loss:.4g} against {baseline.final_loss:.4g}; largest relative change"
            yield self._at_most("loss", measure, change, self.tolerances.loss)

    def videos(self, encode: Callable[[Tensor], Tensor]) -> Iterator[NightlyCheck]:
        """Compare the generated videos. `encode` gives the normalised latents of uint8 [T, 3, H, W]."""
        tolerances = self.tolerances
        if self.current.videos != self.baseline.videos:
            yield self._check("videos", False, "other prompts were generated than for the baseline")
            return
        with Decoders() as decoders:
            for number, video in enumerate(self.current.videos):
                ours = read_video_file(decoders, join(self.current_files.root, video.file))
                theirs = read_video_file(decoders, join(self.baseline_files.root, video.file))
                if ours.shape != theirs.shape:
                    yield self._check(f"video {number}", False, "its size or length is not the baseline's")
                    continue
                ssim = mean_ssim(ours, theirs)
                latent_distance = distance(encode(ours), encode(theirs))
                passed = ssim >= tolerances.video_ssim and latent_distance <= tolerances.video_latents
                finding = f"SSIM {ssim:.3f} (at least {tolerances.video_ssim:g}), "
                finding += f"latent distance {latent_distance:.3f} (at most {tolerances.video_latents:g})"
                yield self._check(f"video {number}", passed, finding)
                if len(ours) > 1:  # also compare motion, since a frozen video has a high SSIM against a calm one
                    moved = frame_change(as_pixels(ours))
                    expected = frame_change(as_pixels(theirs))
                    measure = f"moves {moved:.2f} levels a frame against {expected:.2f}; relative change"
                    change = abs(moved - expected) / max(expected, _MIN_MOTION)
                    yield self._at_most(f"video {number} motion", measure, change, tolerances.motion)

    def student(self) -> Iterator[NightlyCheck]:
        """Compare a student's scores, but not its videos: adversarial training amplifies any rounding difference."""
        for name, expected in self.baseline.student.items():
            score = self.current.student[name]
            change = abs(score - expected) / max(abs(expected), 1e-12)
            measure = f"{score:.3g} against {expected:.3g}; relative change"
            yield self._at_most(name, measure, change, self.tolerances.student)

    def throughput(self, *, gate: bool) -> Iterator[NightlyCheck]:
        for unit, rate in self.current.throughput.items():
            if expected := self.baseline.throughput.get(unit):
                minimum = (1 - self.tolerances.throughput) * expected
                finding = f"{rate:.3g} {unit} against {expected:.3g} (at least {minimum:.3g})"
                yield self._check("throughput", rate >= minimum, finding, "regressed" if gate else "warning")

    def _at_most(self, subject: str, measure: str, value: float, limit: float) -> NightlyCheck:
        if math.isinf(value):
            return self._check(subject, False, "it is missing, is not finite, or has another shape than the baseline's")
        return self._check(subject, value <= limit, f"{measure} {value:.3g} (at most {limit:g})")

    def _check(self, subject: str, passed: bool, finding: str, otherwise: Outcome = "regressed") -> NightlyCheck:
        return NightlyCheck(case=self.name, subject=subject, outcome="passed" if passed else otherwise, finding=finding)

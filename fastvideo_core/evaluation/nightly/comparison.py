"""Checks one case of a nightly regression run against the baseline: its tensors, loss, videos, scores and speed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from safetensors.torch import load
from torch import Tensor

from fastvideo_core.downsample import bin_means
from fastvideo_core.evaluation.nightly.evidence import CaseEvidence, NightlyCheck, Outcome, Tolerances
from fastvideo_core.files.storage import Storage
from fastvideo_core.measures.movement import movement_of
from fastvideo_core.media.encoding import decode_mp4
from fastvideo_core.sampling.ssim import mean_ssim

_TIMESTEP_TOLERANCE = 0.01  # timesteps come from arithmetic alone
_LOSS_BINS = 5
_MIN_MOTION = 1  # in percent of the shorter side per second. A change of less motion may be the noise of the flow
_MIN_MEASURE = 0.1  # a measure's change is relative to at least this, since some measures lie near 0
_NOT_MEASURED = "the baseline has it, and this run could not measure it. Its log says why"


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
        for number, video in enumerate(self.current.videos):
            our_frames, fps = decode_mp4(self.current_files.read(video.file))
            their_frames, their_fps = decode_mp4(self.baseline_files.read(video.file))
            if our_frames.shape != their_frames.shape:
                yield self._check(f"video {number}", False, "its size or length is not the baseline's")
                continue
            ours, theirs = (torch.from_numpy(frames).permute(0, 3, 1, 2) for frames in (our_frames, their_frames))
            ssim = mean_ssim(ours, theirs)
            latent_distance = distance(encode(ours), encode(theirs))
            passed = ssim >= tolerances.video_ssim and latent_distance <= tolerances.video_latents
            finding = f"SSIM {ssim:.3f} (at least {tolerances.video_ssim:g}), "
            finding += f"latent distance {latent_distance:.3f} (at most {tolerances.video_latents:g})"
            yield self._check(f"video {number}", passed, finding)
            moved = movement_of(our_frames, fps)
            expected = movement_of(their_frames, their_fps)
            if moved and expected:  # also compare motion, since a frozen video has a high SSIM against a calm one
                subject = f"video {number} motion"
                yield self._relative(subject, moved.motion, expected.motion, tolerances.motion, floor=_MIN_MOTION)

    def measures(self, of_baseline: Mapping[str, float]) -> Iterator[NightlyCheck]:
        """Say in what way the videos have changed. It only warns, since `videos` decides whether they have."""
        for name in sorted(self.baseline.measures.keys() - self.current.measures.keys()):
            yield self._check(name, False, _NOT_MEASURED, "warning")
        for name, value in self.current.measures.items():
            if name in of_baseline:
                limit = self.tolerances.measures
                yield self._relative(name, value, of_baseline[name], limit, floor=_MIN_MEASURE, otherwise="warning")

    def student(self) -> Iterator[NightlyCheck]:
        """Compare a student's scores, but not its videos: adversarial training amplifies any rounding difference."""
        for name, expected in self.baseline.student.items():
            if name not in self.current.student:
                yield self._check(name, False, _NOT_MEASURED, "warning")
            elif name == "motion" and self.current.motion_version != self.baseline.motion_version:
                finding = "the baseline measured it in another way, so only the gate checks it until a run is accepted"
                yield self._check(name, False, finding, "warning")
            else:
                yield self._relative(name, self.current.student[name], expected, self.tolerances.student)

    def throughput(self, *, gate: bool) -> Iterator[NightlyCheck]:
        for unit, rate in self.current.throughput.items():
            if expected := self.baseline.throughput.get(unit):
                minimum = (1 - self.tolerances.throughput) * expected
                finding = f"{rate:.3g} {unit} against {expected:.3g} (at least {minimum:.3g})"
                yield self._check("throughput", rate >= minimum, finding, "regressed" if gate else "warning")

    def _relative(
        self,
        subject: str,
        value: float,
        expected: float,
        limit: float,
        floor: float = 1e-12,
        otherwise: Outcome = "regressed",
    ) -> NightlyCheck:
        change = abs(value - expected) / max(abs(expected), floor)
        finding = f"{value:.3g} against {expected:.3g}; relative change {change:.3g} (at most {limit:g})"
        return self._check(subject, change <= limit, finding, otherwise)

    def _at_most(self, subject: str, measure: str, value: float, limit: float) -> NightlyCheck:
        if math.isinf(value):
            return self._check(subject, False, "it is missing, is not finite, or has another shape than the baseline's")
        return self._check(subject, value <= limit, f"{measure} {value:.3g} (at most {limit:g})")

    def _check(self, subject: str, passed: bool, finding: str, otherwise: Outcome = "regressed") -> NightlyCheck:
        return NightlyCheck(case=self.name, subject=subject, outcome="passed" if passed else otherwise, finding=finding)

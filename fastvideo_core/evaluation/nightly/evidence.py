"""The records of the nightly regression test: a run's measurements (its evidence), its checks, and their tolerances."""

import re
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat

from fastvideo_core.config.settings import Settings
from fastvideo_core.keys import key_of

Status = Literal["passed", "regressed", "no_baseline"]
Outcome = Literal["passed", "warning", "regressed"]

# The subjects of the two checks that need no baseline. A run that fails either has not learned.
OVERFIT = "overfit"  # a trained model's SSIM against its references
GATE = "gate"  # a student's criteria in `fvflow judge`


class _StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Environment(_StoredModel):
    device: str
    precision: str
    attention_backend: str
    versions: dict[str, str]

    @property
    def key(self) -> str:
        """Selects the baseline. Versions are left out, so that an upgrade is compared with the runs before it."""
        readable = "-".join(re.findall(r"[a-z0-9]+", self.device.lower()))[:60]
        return f"{readable}-{key_of(self.device, self.precision, self.attention_backend)[:12]}"


class EvidenceVideo(_StoredModel):
    caption: str
    file: str  # relative to the evidence folder


class CaseEvidence(_StoredModel):
    """The measurements and files that are kept of one case."""

    settings: dict[str, str]
    rows: int
    tensors: dict[str, str]  # by row id, the file's path relative to the evidence folder
    steps: int = 0
    loss: list[float] = []  # the loss curve, averaged in bins of equally many steps
    videos: list[EvidenceVideo] = []
    ssim_mean: float | None = None  # against the references
    min_ssim: float | None = None
    measures: dict[str, float] = {}  # the mean of each measure of the videos
    throughput: dict[str, float] = {}
    student: dict[str, float] = {}  # a student's energy distance, detail, motion and diversities
    motion_version: int = 1  # of the student's motion, which is comparable only within one version
    criteria: list[tuple[bool, str]] = []  # for each criterion of a student's gate: whether it passed, and why

    @property
    def files(self) -> list[str]:
        return [*self.tensors.values(), *(video.file for video in self.videos)]

    @property
    def final_loss(self) -> float | None:
        return fmean(self.loss[-max(1, len(self.loss) // 10) :]) if self.loss else None


class Evidence(_StoredModel):
    """The measurements and files that are kept of one run. Those of an accepted run are a baseline."""

    run: str
    environment: Environment
    cases: dict[str, CaseEvidence]


class NightlyCheck(_StoredModel):
    case: str
    subject: str
    outcome: Outcome
    finding: str

    def __str__(self) -> str:
        return f"{self.case} {self.subject}: {self.finding}"


class NightlyResult(_StoredModel):
    """One run in the history."""

    run: str
    status: Status
    checks: list[NightlyCheck]
    evidence: Evidence | None = None  # None if the run crashed
    baseline: str | None = None  # the run that it was compared with
    differences: dict[str, tuple[str, str]] = {}  # versions and settings: the baseline's, and this run's
    accepted: bool = False

    def with_outcome(self, outcome: Outcome) -> list[NightlyCheck]:
        return [check for check in self.checks if check.outcome == outcome]

    @property
    def has_learned(self) -> bool:
        return all(check.subject not in (OVERFIT, GATE) for check in self.with_outcome("regressed"))


class Tolerances(Settings):
    """How far a run may be from its baseline. A distance is |this run's tensor - the baseline's| / |the baseline's|."""

    latents: NonNegativeFloat = 0.01
    """Maximum distance of each stored latent, text embedding and image feature."""
    trajectories: NonNegativeFloat = 0.02
    """Maximum distance of each state of a trajectory."""
    loss: NonNegativeFloat = 0.15
    """Maximum relative change of the mean loss in each fifth of the training."""
    video_ssim: float = Field(0.9, ge=-1, le=1)
    """Minimum SSIM between a generated video and the baseline's."""
    video_latents: NonNegativeFloat = 0.2
    """Maximum distance between the latents of a generated video and of the baseline's."""
    motion: NonNegativeFloat = 0.5
    """Maximum relative change of how much a generated video moves."""
    measures: NonNegativeFloat = 0.2
    """Relative change of a measure of the generated videos, such as their likeness, above which the run warns."""
    student: NonNegativeFloat = 0.5
    """Maximum relative change of a distilled student's energy distance, detail, motion and diversities."""
    throughput: float = Field(0.3, ge=0, le=1)
    """The share of the baseline's speed that a stage may lose."""

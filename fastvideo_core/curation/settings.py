"""The settings of `fvflow curate`."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fastvideo_core.config.settings import CommaSeparated, Location, Name, Settings, as_text
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_http
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.models.families.settings import ModelPath

Stage = Literal["cuts", "bars", "scores", "duplicates"]
Bounds = tuple[float | None, float | None]

OWN_SCORES = ("brightness", "motion", "sharpness")

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_SCORER = re.compile(rf"([\w-]+)(?::({_NUMBER})?(?::({_NUMBER}))?)?")
_INSTRUCTION = (
    "These are frames of one video shot, in order. Describe the shot in one paragraph: the subject, what it does, the "
    "setting, the light and the camera's movement. Do not mention the frames."
)


def _named_with_bounds(given: str) -> str:
    if not _SCORER.fullmatch(given):
        raise ValueError(f"'{given[:40]}' is not NAME, NAME:LEAST, NAME::MOST or NAME:LEAST:MOST")
    return given


class ClipFilterSettings(Settings):
    """Which clips are kept. None of these makes a video be scanned again."""

    heading = "Choosing clips"

    cut_threshold: float = Field(3.0, gt=1)
    """A cut changes the picture this many times as much as the frames around it do. Lower finds more."""
    min_seconds: NonNegativeFloat = 1.0
    """Drop a shorter shot."""
    max_seconds: PositiveFloat | None = None
    """Divide a longer shot into equal clips. Default: a shot is one clip."""
    min_brightness: NonNegativeFloat = 40
    """Drop a clip as dark if 99% of its pixels are darker than this, from 0 to 255."""
    min_motion: NonNegativeFloat = 1.0
    """Drop a clip as static if 99% of it moves less in a quarter second, in 256ths of its shorter side."""
    min_sharpness: NonNegativeFloat = 6
    """Drop a clip as blurry if the variance of its Laplacian is lower."""
    duplicate_distance: float = Field(6, ge=0, le=12)
    """Clips may be copies if the 64-bit hashes of their frames differ in at most this many bits on average."""
    duplicate_cosine: float = Field(0.92, ge=0.5, le=1)
    """With an embedder, clips are also copies if their embeddings are at least this alike."""
    scorers: Annotated[tuple[Annotated[str, AfterValidator(_named_with_bounds)], ...], CommaSeparated] = ()
    """Installed scorers, each with any least and most score to keep, such as aesthetic:4.5,text::0.1."""

    @property
    def scorer_bounds(self) -> dict[str, Bounds]:
        parsed = (match.groups() for each in self.scorers if (match := _SCORER.fullmatch(each)))
        return {name: (float(least) if least else None, float(most) if most else None) for name, least, most in parsed}

    @property
    def bounds(self) -> dict[str, Bounds]:
        """Each score's least and most, in the order in which they are tested. Darkness lowers the others."""
        least = {"brightness": self.min_brightness, "motion": self.min_motion, "sharpness": self.min_sharpness}
        return {name: (value, None) for name, value in least.items()} | self.scorer_bounds


class CaptionSettings(Settings):
    """Which model writes captions, and how."""

    heading = "Captions"

    captioner: ModelPath | None = None
    """A vision-language model's Hub id or folder, or an OpenAI-compatible endpoint such as http://host:8000/v1."""
    captioner_model: Name | None = None
    """The model to ask an endpoint for. Default: the only one that it serves."""
    caption_instruction: Annotated[str, BeforeValidator(as_text), Field(min_length=1)] = _INSTRUCTION
    """What the model is asked, beside a clip's frames. By default, a photo gets an instruction for a photo."""
    caption_frames: int = Field(4, ge=1, le=64)
    """How many frames of each clip the model sees."""
    caption_tokens: PositiveInt = 200
    """The longest caption, in tokens. A longer one loses its last sentences. A model that reasons gets 2,048 more."""
    recaption: bool = False
    """Also caption the clips that came with a caption. Those that you wrote in the table always stay."""

    @property
    def has_endpoint(self) -> bool:
        return is_http(self.captioner or "")

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if self.recaption and not self.captioner:
            raise ValueError("recaption needs a captioner")
        if self.captioner_model and not self.has_endpoint:
            raise ValueError("captioner_model is for an endpoint. Give its URL as captioner, or the model itself there")
        return self


class CurationSettings(CaptionSettings, ClipFilterSettings, SourceSettings):
    """The footage, where its table goes, and what is done to it."""

    heading = "Curation"

    output_dir: Location
    """Receives clips.csv, and the annotations that later runs reuse."""
    stages: Annotated[tuple[Stage, ...], CommaSeparated] = ("cuts", "bars", "scores", "duplicates")
    """Which of cuts, bars, scores and duplicates are done."""
    embedder: ModelPath | None = None
    """An image model, such as facebook/dinov2-small, that also finds mirrored and reframed copies."""
    cache_dir: Location | None = None
    """Where downloads and file metadata are kept. Default: $FVFLOW_CACHE_DIR, or ~/.cache/fvflow and $HF_HOME."""
    decode_timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds that decoding one video may take, beyond 20 for each of its own."""
    retries: NonNegativeInt = 2
    """How often a video or a caption that failed is tried again within the run."""

    @property
    def needs_captions(self) -> bool:
        return False

    @property
    def score_names(self) -> list[str]:
        return [*(OWN_SCORES if "scores" in self.stages else ()), *self.scorer_bounds]

    @property
    def needs_samples(self) -> bool:
        return bool(self.scorers) or self.stages not in ((), ("cuts",))

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)

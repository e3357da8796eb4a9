"""The settings of `fvflow curate`."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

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

from fastvideo_core.config.settings import CommaSeparated, Location, Name, OneOrMore, Settings, Text, as_text
from fastvideo_core.curation.clip import CAPTION_FIT
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.locations import is_http
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.measures.settings import PICTURE_MODEL, TEXT_MODEL, OptionalModel
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.models.families.settings import ModelPath

Stage = Literal["cuts", "bars", "scores", "duplicates"]
ModelKind = Literal["embedding", "embedding_for_text", "caption"]
Bounds = tuple[float | None, float | None]

BUILTIN_SCORES = ("brightness", "motion", "sharpness")
# Each of these settings gives the table a column of its name.
PICTURE_FILTERS = ("keep_like", "drop_like")
PHRASE_FILTERS = ("keep_showing", "drop_showing")

Phrases = Annotated[list[Annotated[Text, Field(min_length=1)]], OneOrMore]

_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)"
_SCORER = re.compile(rf"([\w-]+)(?::({_NUMBER})?(?::({_NUMBER}))?)?")
VIDEO_INSTRUCTION = (
    "These are frames of one video shot, in order. Describe the shot in one paragraph: the subject, what it does, the "
    "setting, the light and the camera's movement. Do not mention the frames."
)
PHOTO_INSTRUCTION = "Describe this photo in one paragraph: the subject, the setting, the light and the framing."


def _check_scorer_syntax(text: str) -> str:
    if not _SCORER.fullmatch(text):
        raise ValueError(f"'{text[:40]}' is not NAME, NAME:LEAST, NAME::MOST or NAME:LEAST:MOST")
    return text


class ClipFilterSettings(Settings):
    """Decides which clips are kept. Changing a threshold never makes a video be scanned again."""

    heading = "Choosing clips"

    cut_threshold: float = Field(3.0, gt=1)
    """A frame is a cut if it changes this many times as much as the frames around it. Lower values find more cuts."""
    min_seconds: NonNegativeFloat = 1.0
    """Drop shots that are shorter than this many seconds."""
    max_seconds: PositiveFloat | None = None
    """Divide shots longer than this many seconds into equal clips. Default: each shot is one clip."""
    min_brightness: NonNegativeFloat = 40
    """Drop a clip as dark if 99% of its pixels are darker than this, from 0 to 255."""
    min_motion: NonNegativeFloat = 1.0
    """Drop a clip as static if 99% of it moves less in a quarter second, in 256ths of its shorter side."""
    min_sharpness: NonNegativeFloat = 6
    """Drop a clip as blurry if the variance of its Laplacian is lower than this."""
    duplicate_distance: float = Field(6, ge=0, le=12)
    """Clips may be copies if the 64-bit hashes of their frames differ in at most this many bits on average."""
    duplicate_cosine: float = Field(0.4, ge=0, le=1)
    """With --picture-model, a clip may be a crop of another if their embeddings have at least this cosine."""
    scorers: Annotated[tuple[Annotated[str, AfterValidator(_check_scorer_syntax)], ...], CommaSeparated] = ()
    """Installed scorers to run, each with an optional minimum and maximum score, such as aesthetic:4.5,text::0.1."""

    @property
    def scorer_bounds(self) -> dict[str, Bounds]:
        bounds = {}
        for match in filter(None, map(_SCORER.fullmatch, self.scorers)):
            name, minimum, maximum = match.groups()
            bounds[name] = (float(minimum) if minimum else None, float(maximum) if maximum else None)
        return bounds

    @property
    def bounds(self) -> dict[str, Bounds]:
        """Each score's (minimum, maximum), in test order. Brightness is first, since darkness lowers the others."""
        minimum = {"brightness": self.min_brightness, "motion": self.min_motion, "sharpness": self.min_sharpness}
        return {name: (value, None) for name, value in minimum.items()} | self.scorer_bounds


class ContentSettings(Settings):
    """Decides by what clips show. Each of these needs a model, and none runs unless it is asked for."""

    heading = "Choosing by what clips show"

    keep_like: Annotated[list[Location], OneOrMore] = []
    """Keep only clips that look like one of these pictures: a file, a folder or a glob. May be repeated."""
    drop_like: Annotated[list[Location], OneOrMore] = []
    """Drop clips that look like one of these pictures: a file, a folder or a glob. May be repeated."""
    likeness_threshold: float = Field(0.45, ge=0, le=1)
    """A clip looks like a picture if their embeddings have at least this cosine similarity."""
    keep_showing: Phrases = []
    """Keep only clips that show what this phrase says, such as "a red car". If repeated, any of the phrases will do."""
    drop_showing: Phrases = []
    """Drop clips that show what this phrase says, such as "a title card". May be repeated."""
    check_captions: bool = False
    """Flag each caption that does not fit its clip, except those that you wrote in the table. The clip is kept."""
    match_threshold: float = Field(2.5, allow_inf_nan=False)
    """A phrase or a caption fits a clip if it matches this many standard deviations better than unrelated phrases."""

    @property
    def has_pictures(self) -> bool:
        return bool(self.keep_like or self.drop_like)

    @property
    def has_phrases(self) -> bool:
        return bool(self.keep_showing or self.drop_showing)

    @property
    def content_thresholds(self) -> dict[str, float]:
        """The threshold of each score that these settings add to the table."""
        thresholds = {name: self.likeness_threshold for name in PICTURE_FILTERS if getattr(self, name)}
        thresholds |= {name: self.match_threshold for name in PHRASE_FILTERS if getattr(self, name)}
        if self.check_captions:
            thresholds[CAPTION_FIT] = self.match_threshold
        return thresholds


class CaptionSettings(Settings):
    """Which model writes captions, and how."""

    heading = "Captions"

    captioner: ModelPath | None = None
    """A vision-language model's Hub id or folder, or an OpenAI-compatible endpoint such as http://host:8000/v1."""
    captioner_model: Name | None = None
    """Name of the model to request from a captioning endpoint. Default: the only model that it serves."""
    caption_instruction: Annotated[str, BeforeValidator(as_text), Field(min_length=1)] = VIDEO_INSTRUCTION
    """Prompt that the captioner gets with a clip's frames. By default, photos get a prompt of their own."""
    caption_frames: int = Field(4, ge=1, le=64)
    """How many frames of each clip the captioner sees."""
    caption_tokens: PositiveInt = 200
    """The longest caption, in tokens. A longer one loses its last sentences. A model that reasons gets 2,048 more."""
    recaption: bool = False
    """Also caption the clips that came with a caption. Captions that you wrote in the table always stay."""

    @property
    def has_endpoint(self) -> bool:
        return is_http(self.captioner or "")

    @model_validator(mode="after")
    def _check_captioner(self) -> Self:
        if self.recaption and not self.captioner:
            raise ValueError("--recaption needs a model. Give --captioner too")
        if self.captioner_model and not self.has_endpoint:
            raise ValueError("--captioner-model is for an endpoint. Give its URL as --captioner, or the model itself")
        return self


class CurationSettings(CaptionSettings, ContentSettings, ClipFilterSettings, SourceSettings):
    """The footage, where its table goes, and what is done to it."""

    heading = "Curation"
    aliases: ClassVar[Mapping[str, str]] = {"embedder": "picture_model"}

    output_dir: Location
    """Folder that receives clips.csv, and the annotations that later runs reuse."""
    stages: Annotated[tuple[Stage, ...], CommaSeparated] = ("cuts", "bars", "scores", "duplicates")
    """Curation stages to run: any of cuts, bars, scores and duplicates."""
    picture_model: OptionalModel = None
    """Also find cropped copies, with this image model. Pictures are compared by it too, or by facebook/dinov2-base."""
    text_model: ModelPath = TEXT_MODEL
    """The model that compares clips with phrases and captions, such as SigLIP or CLIP: a Hub id or a folder."""
    cache_dir: Location | None = None
    """Where downloads and file metadata are kept. Default: $FVFLOW_CACHE_DIR, or ~/.cache/fvflow and $HF_HOME."""
    decode_timeout: PositiveFloat = DEFAULT_TIMEOUT
    """Seconds that decoding one video may take, in addition to 20 for each second of video."""
    retries: NonNegativeInt = 2
    """How often a video or a caption that failed is tried again within the run."""

    @property
    def needs_captions(self) -> bool:
        return False

    @property
    def score_names(self) -> list[str]:
        return [*(BUILTIN_SCORES if "scores" in self.stages else ()), *self.scorer_bounds, *self.content_thresholds]

    @property
    def finds_crops(self) -> bool:
        return bool(self.picture_model) and "duplicates" in self.stages

    @property
    def model_paths(self) -> dict[ModelKind, str]:
        """The local models that this curation needs, by the kind of annotation that each makes."""
        paths = dict[ModelKind, str]()
        if self.finds_crops or self.has_pictures:
            paths["embedding"] = self.picture_model or PICTURE_MODEL
        if self.has_phrases or self.check_captions:
            paths["embedding_for_text"] = self.text_model
        if self.captioner and not self.has_endpoint:
            paths["caption"] = self.captioner
        return paths

    @property
    def needs_samples(self) -> bool:
        """Whether scans must measure sampled frames in detail. Finding cuts alone does not need that."""
        return bool(self.scorers) or self.stages not in ((), ("cuts",))

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)

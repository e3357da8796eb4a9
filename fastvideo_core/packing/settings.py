"""The settings in a packed dataset's YAML file, and the task and modality tags as the Lance models expect them."""

from collections import Counter
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fastvideo_core.config.settings import Location, OneOrMore, Settings

Kind = Literal["understanding", "generation"]
Mode = Literal["causal", "full", "noise"]
Task = Literal["t2v", "identity_reference", "edit", "reference_edit", "maze"]

TASK_TAGS: dict[Task, int] = {"t2v": 0, "identity_reference": 1, "edit": 2, "reference_edit": 3, "maze": 3}

Grid = tuple[PositiveInt, PositiveInt, PositiveInt]  # frames, height, width
Probability = Annotated[float, Field(ge=0, le=1)]
Token = Annotated[NonNegativeInt | str, Field(union_mode="left_to_right")]


class Modality(IntEnum):
    """The kind of segment that a token belongs to."""

    TEMPLATE = -1
    TEXT = 0
    TARGET = 1
    EDIT_SOURCE = 2
    REFERENCE = 3
    VIT = 4


class TokenCount(NamedTuple):
    tokens: int
    loss_tokens: int = 0  # those that carry a text loss


class PackLimits(Settings):
    """The limits on a pack, and on each sample in it."""

    max_tokens: PositiveInt = 36_864
    """Maximum number of tokens in a pack."""
    target_tokens: PositiveInt | None = None
    """A pack that has this many tokens takes no more samples. Default: max_tokens."""
    max_sample_tokens: PositiveInt | None = None
    """Maximum number of tokens in a sample. Default: max_tokens."""
    max_loss_tokens: PositiveInt = 1_000_000
    """Maximum number of tokens with a text loss in a pack, which bounds the memory for logits."""
    look_ahead: PositiveInt = 50
    """Number of waiting samples from which the packer chooses."""

    @model_validator(mode="after")
    def _check_within_max_tokens(self) -> Self:
        for name in ("target_tokens", "max_sample_tokens"):
            if (getattr(self, name) or 0) > self.max_tokens:
                raise ValueError(f"{name} is over max_tokens ({self.max_tokens}). Lower it, or raise max_tokens")
        return self

    def why_it_cannot_fit(self, size: TokenCount) -> str | None:
        """Say why no pack can hold a sample of this size, with the remedy."""
        limit = self.max_sample_tokens or self.max_tokens
        if size.tokens > limit:
            setting = "max_sample_tokens" if self.max_sample_tokens else "max_tokens"
            return f"has {size.tokens} tokens, over the limit of {limit}. Shorten it, or raise {setting}"
        if size.loss_tokens > self.max_loss_tokens:
            return (
                f"has {size.loss_tokens} tokens with a text loss, over the limit of {self.max_loss_tokens}. "
                "Shorten it, or raise max_loss_tokens"
            )
        return None if size.tokens > 0 else "has no tokens. Remove it"


_TEXT_MODES = {"0": "remove", "1": "markers", "2": "unconditional"}
_MayBeNumber = BeforeValidator(lambda mode: _TEXT_MODES.get(str(mode), mode))
_MayBeBlank = BeforeValidator(lambda section: {} if section is None else section)


class GroupDatasetSettings(Settings):
    """One dataset of a group: a parquet dataset, or samples that are given in Python."""

    path: Location | None = None
    """Path or URL of a parquet dataset."""
    source: str | None = None
    """Name of a sequence of samples that is passed in Python, instead of a path."""
    task: Task = "t2v"
    """The task tag of a parquet dataset's samples."""
    frame_condition_idx: Annotated[tuple[int, ...], OneOrMore] = ()
    """The latent frames of a parquet dataset's clips that stay clean. Its stills have none."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_path_or_source(self) -> Self:
        if (self.path is None) == (self.source is None):
            raise ValueError("each dataset needs either a path or a source")
        if self.source and (self.task != "t2v" or self.frame_condition_idx):
            raise ValueError(f"the samples of '{self.source}' bring their own task and frame_condition_idx")
        return self


class GroupSettings(Settings):
    """Datasets that are shuffled together, and their share of the samples."""

    datasets: Annotated[tuple[GroupDatasetSettings, ...], OneOrMore]
    """The group's datasets. They are shuffled together, and a pass over the group has each of their samples once."""
    weight: PositiveFloat = 1.0
    """The group's share of the samples, relative to the other groups."""
    mandatory: bool = False
    """Whether every pack must have a sample of this group."""
    kind: Kind = "generation"
    """`generation` learns visuals from text, and `understanding` learns text from visuals."""

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        if not self.datasets:
            raise ValueError("it has no datasets. List at least one")
        for dataset, count in Counter(self.datasets).items():
            if count > 1:
                raise ValueError(f"{dataset.path or dataset.source} is listed twice. To see it more, raise a weight")
            if self.kind == "understanding" and dataset.frame_condition_idx:
                raise ValueError("frame_condition_idx is for targets, so it needs `kind: generation`")
        return self


class TokenSettings(Settings):
    """The special tokens, each an id or a token of the tokenizer. The defaults are Qwen's."""

    text_begin: Token = "<|im_start|>"
    text_end: Token = "<|im_end|>"
    vision_begin: Token = "<|vision_start|>"
    vision_end: Token = "<|vision_end|>"
    unconditional: Token | None = None
    """Replaces dropped text under `text_mode: unconditional`."""
    placeholders: Annotated[tuple[Token, ...], OneOrMore] = ()
    """The tokens that stand for a video or an image in a chat template."""


class DropoutSettings(Settings):
    """How often each kind of condition is dropped."""

    text: Probability = 0.1
    vit: Probability = 0.4
    vae: Probability = 0.1
    text_mode: Annotated[Literal["remove", "markers", "unconditional"], _MayBeNumber] = "remove"
    """What becomes of dropped text. Lance's types 0, 1 and 2 are accepted too."""


class GeometrySettings(Settings):
    """How pixels and latents become tokens."""

    vae_stride: Grid = (4, 8, 8)
    """Frames, rows and columns of pixels in one latent."""
    latent_patch: Grid = (1, 2, 2)
    """Frames, rows and columns of latents in one token."""
    vit_patch: Grid = (2, 14, 14)
    """Frames, rows and columns of pixels in one ViT patch."""
    vit_merge: PositiveInt = 2
    """A ViT token is a square with this many patches on a side."""
    max_grid: Grid = (64, 128, 128)
    """The largest VAE segment, in tokens."""
    latent_positions: Literal["direct", "stretched"] = "direct"
    """Whether a token's position is its own frame, row and column, or is stretched over `max_grid`."""


class PackingSettings(PackLimits):
    """The whole config of a packed dataset."""

    groups: dict[Annotated[str, BeforeValidator(str)], GroupSettings]
    require_both_kinds: bool = False
    """Whether every pack must have a sample for understanding and one for generation."""
    seed: int = 0
    epochs: PositiveInt | None = None
    """Passes over each group. By default, the packs never end."""
    oversized: Literal["error", "skip"] = "error"
    """What to do with a sample that fits no pack. A skipped sample is logged, and named in a pack's `skipped`."""
    balance_packs: PositiveInt = 16
    """With several ranks, this many packs are planned ahead, and all ranks order theirs alike by attention cost."""
    tokenizer: str | None = None
    """A folder or Hub id, for the captions of parquet datasets and for tokens that are given by name."""
    tokens: Annotated[TokenSettings, _MayBeBlank] = Field(default_factory=TokenSettings)
    dropout: Annotated[DropoutSettings, _MayBeBlank] = Field(default_factory=DropoutSettings)
    geometry: Annotated[GeometrySettings, _MayBeBlank] = Field(default_factory=GeometrySettings)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.groups:
            raise ValueError("there are no groups. Name at least one")
        if self.require_both_kinds and len({group.kind for group in self.groups.values()}) < 2:
            raise ValueError("require_both_kinds needs a group of kind understanding and one of kind generation")
        if self.dropout.text_mode == "unconditional" and self.tokens.unconditional is None:
            raise ValueError("dropout.text_mode is unconditional, so tokens.unconditional must be given")
        return self

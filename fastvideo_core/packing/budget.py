"""How much a pack holds."""

from typing import NamedTuple, Self

from pydantic import PositiveInt, model_validator

from fastvideo_core.config.settings import Settings


class Size(NamedTuple):
    """How much of a pack's budget a sample takes."""

    tokens: int
    loss_tokens: int = 0  # those that carry a text loss


class Budget(Settings):
    """The limits on a pack, and on each sample in it."""

    max_tokens: PositiveInt = 36_864
    """The cap: no pack has more tokens."""
    target_tokens: PositiveInt | None = None
    """A pack that has this many tokens takes no more samples. By default, the cap."""
    max_sample_tokens: PositiveInt | None = None
    """The longest sample. By default, the cap."""
    max_loss_tokens: PositiveInt = 1_000_000
    """The most tokens with a text loss in a pack, which bounds the memory for logits."""
    look_ahead: PositiveInt = 50
    """How many samples wait for a place."""

    @model_validator(mode="after")
    def _within_the_cap(self) -> Self:
        for name in ("target_tokens", "max_sample_tokens"):
            if (getattr(self, name) or 0) > self.max_tokens:
                raise ValueError(f"{name} is over max_tokens ({self.max_tokens}). Lower it, or raise max_tokens")
        return self

    def objection(self, size: Size) -> str | None:
        """Say why no pack can hold a sample of this size, with the remedy."""
        if size.tokens > (limit := self.max_sample_tokens or self.max_tokens):
            setting = "max_sample_tokens" if self.max_sample_tokens else "max_tokens"
            return f"has {size.tokens} tokens, over the limit of {limit}. Shorten it, or raise {setting}"
        if size.loss_tokens > self.max_loss_tokens:
            return (
                f"has {size.loss_tokens} tokens with a text loss, over the limit of {self.max_loss_tokens}. "
                "Shorten it, or raise max_loss_tokens"
            )
        return None if size.tokens > 0 else "has no tokens. Remove it"

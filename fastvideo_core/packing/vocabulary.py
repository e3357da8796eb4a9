"""The special tokens, as ids, and the tokenizer that names them."""

import os
from dataclasses import dataclass
from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.packing.settings import Token, TokenSettings


@dataclass(frozen=True)
class Markers:
    """The ids of the special tokens."""

    text_begin: int
    text_end: int
    vision_begin: int
    vision_end: int
    unconditional: int | None = None
    placeholders: tuple[int, ...] = ()


def open_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer  # takes seconds, and sources that bring their own ids do without

    try:
        return AutoTokenizer.from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise RequestError(f"Cannot load the tokenizer {name} ({cause}). Give its folder or its Hub id.") from None


def markers_of(tokens: TokenSettings, tokenizer: Any | None) -> Markers:
    vocabulary: dict[str, int] = {} if tokenizer is None else tokenizer.get_vocab()

    def id_of(setting: str, token: Token) -> int:
        if isinstance(token, int):
            return token
        if token not in vocabulary:
            cause = "no tokenizer is named" if tokenizer is None else "the tokenizer has no such token"
            raise RequestError(f"tokens.{setting} is '{token}', but {cause}. Give an id, or a tokenizer that has it.")
        return vocabulary[token]

    return Markers(
        id_of("text_begin", tokens.text_begin),
        id_of("text_end", tokens.text_end),
        id_of("vision_begin", tokens.vision_begin),
        id_of("vision_end", tokens.vision_end),
        None if tokens.unconditional is None else id_of("unconditional", tokens.unconditional),
        tuple(id_of("placeholders", token) for token in tokens.placeholders),
    )

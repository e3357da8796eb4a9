"""The settings that say where an input is and how it is read."""

import codecs
from typing import Annotated

from pydantic import Field, field_validator

from fastvideo_core.config.settings import Location, OneOrMore, Settings


class SourceSettings(Settings):
    """Where the samples are, and how their tables and text are read."""

    heading = "Reading the input"

    input: Annotated[list[Location], OneOrMore, Field(min_length=1)]
    """The samples: a folder, table, merge.txt, prompt file or archive, as a path, URL or glob. May be repeated."""
    path_column: str | None = None
    """The table column that names each video or image, if it has an unusual name."""
    caption_column: str | None = None
    """The table column that holds the captions, if it has an unusual name."""
    media_root: Location | None = None
    """The folder that the paths in a table or list are relative to, if it is not the file's own."""
    charset: str | None = None
    """The encoding of text files that are neither Unicode nor Windows-1252, such as shift_jis or cp1251."""

    @field_validator("charset")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"Python knows no encoding '{name}'; try shift_jis, gbk, cp1251 or mac_roman") from None

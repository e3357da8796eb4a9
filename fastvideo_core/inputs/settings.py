"""The settings that say where an input is and how it is read."""

import codecs
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fastvideo_core.config.settings import CommaSeparated, Location, Name, OneOrMore, Settings


def _true_means_all(given: Any) -> Any:
    return ["all"] * given if isinstance(given, bool) else given


def _known_encoding(name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"Python knows no encoding '{name}'; try shift_jis, gbk, cp1251 or mac_roman") from None


Charset = Annotated[Name | None, AfterValidator(_known_encoding)]


class SourceSettings(Settings):
    """Where the samples are, and how their tables and text are read."""

    heading = "Reading the input"
    by_itself: ClassVar = {"keep_columns": "all"}

    input: Annotated[list[Location], OneOrMore, Field(min_length=1)]
    """The samples: a folder, table, merge.txt, prompt file or archive, as a path, URL or glob. May be repeated."""
    path_column: Name | None = None
    """The table column that names each video or image, if it has an unusual name."""
    caption_column: Name | None = None
    """The table column that holds the captions, if it has an unusual name."""
    media_root: Location | None = None
    """The folder that the paths in a table or list are relative to, if it is not the file's own."""
    ranges: Literal["seconds", "milliseconds", "frames", "ignore"] | None = None
    """The unit of a table's bare starts and ends; or ignore, for clips that are cut already. Default: by the column."""
    crops: Literal["xywh", "xyxy", "xxyy", "ignore"] | None = None
    """The order of the four numbers in a table's crop column; or ignore. Default: xxyy in Open-Sora-Plan's tables."""
    splits: Annotated[tuple[Literal["train", "validation", "test", "all"], ...], CommaSeparated] = ()
    """The splits to read, such as train,validation. Default: all but validation and test."""
    keep_columns: Annotated[tuple[str, ...], CommaSeparated, BeforeValidator(_true_means_all)] = ()
    """Store these columns of a table in the rows, such as score,source. By itself, or as all: every other column."""
    ignore_columns: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Read tables as if they lacked these columns, such as num_repeats,mask. As all: any column that is refused."""
    charset: Charset = None
    """The encoding of text files that are not Unicode, such as shift_jis or cp1250. Default: Windows-1252."""

    @property
    def input_kind(self) -> Literal["clips", "either", "prompts"]:
        """What the rows are made of."""
        return "clips"

    @property
    def needs_captions(self) -> bool:
        return True

    @property
    def keeps_all(self) -> bool:
        return "all" in self.keep_columns

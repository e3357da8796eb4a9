"""The settings that say where an input is and how it is read."""

import codecs
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fastvideo_core.config.settings import CommaSeparated, Location, Name, OneOrMore, Settings


def _true_means_all(value: Any) -> Any:
    if isinstance(value, bool):
        return ["all"] if value else []
    return value


def _canonical_encoding(name: str | None) -> str | None:
    try:
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"Python knows no encoding '{name}'; try shift_jis, gbk, cp1251 or mac_roman") from None


Charset = Annotated[Name | None, AfterValidator(_canonical_encoding)]


class ReadingSettings(Settings):
    """How an input's tables and text are read."""

    heading = "Reading the input"

    path_column: Name | None = None
    """The table column that names each video or image, if it has an unusual name."""
    caption_column: Name | None = None
    """The table column that holds the captions, if it has an unusual name."""
    media_root: Location | None = None
    """The folder that the paths in a table or list are relative to, if it is not the file's own."""
    ranges: Literal["seconds", "milliseconds", "frames", "ignore"] | None = None
    """Unit of a table's start and end numbers; or ignore, for clips that are already cut. Default: by column name."""
    crops: Literal["xywh", "xyxy", "xxyy", "ignore"] | None = None
    """The order of the four numbers in a table's crop column; or ignore. Default: xxyy in Open-Sora-Plan's tables."""
    splits: Annotated[tuple[Literal["train", "validation", "test", "all"], ...], CommaSeparated] = ()
    """The splits to read, such as train,validation. Default: all but validation and test."""
    ignore_columns: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Table columns to ignore, such as num_repeats,mask. With all, every unsupported column is ignored."""
    charset: Charset = None
    """The encoding of text files that are not Unicode, such as shift_jis or cp1250. Default: Windows-1252."""


class SourceSettings(ReadingSettings):
    """Where the samples are, and how their tables and text are read."""

    heading = "Reading the input"
    bare_flag_values: ClassVar = {"keep_columns": "all"}

    input: Annotated[list[Location], OneOrMore, Field(min_length=1)]
    """The samples: a folder, table, merge.txt, prompt file or archive, as a path, URL or glob. May be repeated."""
    keep_columns: Annotated[tuple[str, ...], CommaSeparated, BeforeValidator(_true_means_all)] = ()
    """Table columns to store in the dataset's rows, such as score,source. Without a value, or as all: every column."""

    @property
    def input_kind(self) -> Literal["clips", "either", "prompts"]:
        """What the dataset's rows are made from: clips, prompts alone, or whichever the input has."""
        return "clips"

    @property
    def needs_captions(self) -> bool:
        return True

    @property
    def reads_controls(self) -> bool:
        return False

    @property
    def keeps_all(self) -> bool:
        return "all" in self.keep_columns

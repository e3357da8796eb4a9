"""The dataset files of musubi-tuner, diffusion-pipe, kohya's sd-scripts and finetrainers."""

import math
import os
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import ArchiveMembers
from fastvideo_core.files.listing import Folder, exists
from fastvideo_core.files.locations import is_local
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.inputs.captions.sidecars import Sidecars
from fastvideo_core.inputs.detect import prefix_names, read_input
from fastvideo_core.inputs.entry import (
    CAPTION_SUFFIXES,
    IMAGE_SUFFIXES,
    Entry,
    InputFile,
    InputReader,
    Layout,
    LayoutInput,
    check_table_size,
    is_media,
    suffix_of,
)
from fastvideo_core.inputs.file_lookup import ListedClip, listed_entries
from fastvideo_core.inputs.tables.table import InputTable
from fastvideo_core.inputs.trainer_settings import FOLDER_KEYS, TABLE_KEYS, TrainerConfig, TrainerDataset
from fastvideo_core.inputs.unused import unused_among

Section = Mapping[str, Any]

_CONFIG_SUFFIXES = (".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf")
_NESTED = ("general", "datasets", "subsets", "directory")
_MOST_BYTES = 1 << 20
_MOST_COPIES = 1000
# The openings that finetrainers takes off a caption with remove_common_llm_caption_prefixes.
_CAPTIONER_OPENING = re.compile(
    r"^(In the (video|clip),|In this video( clip)?,|Caption:|((This|The) (video|clip|image|picture)|The animation) "
    r"(shows|depicts|features|captures|highlights|introduces|presents))\s*"
)


def _read(source: LayoutInput) -> list[Entry] | None:
    if not (document := source.document or _only_config(source)):
        return None
    if not (sections := _sections(document, source.reader)):
        if source.document and suffix_of(document.name) in _CONFIG_SUFFIXES:
            raise _no_dataset_file(document)
        return None
    common_repeats = math.gcd(*(_repeats(section) for section in sections))
    entries = []
    datasets = []
    for section in sections:
        listed = list(_Dataset(document, section, source.reader).entries())
        entries += listed
        entries += _copies(listed, _repeats(section) // common_repeats, document)
        files = frozenset(entry.file for entry in listed if entry.file and not entry.is_unused)
        datasets.append(TrainerDataset(storable(document.name), section, files))
    notice = "its sizes, lengths and repeats apply where it is the input of preprocess."
    config = TrainerConfig("notice", notice, tuple(datasets), common_repeats)
    return [*entries, Entry(storable(document.name), (), problem=config)]


def _no_dataset_file(document: InputFile) -> RequestError:
    return RequestError(
        f"{document.name} is a config, but no dataset file of musubi-tuner, diffusion-pipe, kohya or finetrainers. "
        "Give that file, or the folder of clips, as --input. For a job of ai-toolkit, give its folder_path, and its "
        "resolution and num_frames as flags."
    )


def _repeats(section: Section) -> int:
    """Any value but a whole number is refused later, with the dataset's other settings."""
    count = section.get("num_repeats", 1)
    return max(1, int(count)) if str(count).removesuffix(".0").isdecimal() else 1


def _copies(entries: list[Entry], times: int, document: InputFile) -> list[Entry]:
    """Return the further entries by which a dataset counts so many `times` beside the file's others."""
    if times > _MOST_COPIES:
        raise RequestError(
            f"The num_repeats in {document.name} would store each clip {times:,} times, past the limit of "
            f"{_MOST_COPIES:,}. Give the datasets smaller counts."
        )
    check_table_size(document.name, rows=len(entries) * times)
    usable = [entry for entry in entries if not entry.problem]
    return [replace(entry, details=entry.details._replace(copy=copy)) for copy in range(1, times) for entry in usable]


def is_dataset_file(document: InputFile, reader: InputReader) -> bool:
    return bool(_sections(document, reader))


def _only_config(source: LayoutInput) -> InputFile | None:
    """A folder that holds the clips too is read as a folder, unless only its config says where the captions are."""
    documents = [source.at(name) for name in source.top.values() if suffix_of(name) == ".toml"]
    if not documents:
        return None
    if any(suffix_of(name) in (*CAPTION_SUFFIXES, ".csv", ".jsonl", ".parquet") for name in source.files):
        return None
    documents = [document for document in documents if is_dataset_file(document, source.reader)]
    if len(documents) > 1:
        names = ", ".join(document.name for document in documents[:5])
        raise RequestError(f"The input holds several dataset files ({names}). Give one as --input.")
    return documents[0] if documents else None


def _sections(document: InputFile, reader: InputReader) -> list[Section]:
    """List the config's datasets, each with the keys that it inherits."""
    suffix = suffix_of(document.name)
    if suffix not in (".toml", ".json") or document.file.size > _MOST_BYTES:
        return []
    text = reader.text(document.name, document.file)
    if suffix == ".json" and '"datasets"' not in text:
        return []
    try:
        config = tomllib.loads(text) if suffix == ".toml" else parse_json(text, document.name)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RequestError(f"{document.name} is not valid TOML ({error}). In a Windows path, write / for \\.") from None
    except RequestError:  # JSON Lines
        return []
    if not isinstance(config, dict):
        return []
    if "job" in config and "config" in config:
        raise _no_dataset_file(document)
    general = config["general"] if isinstance(config.get("general"), dict) else {}
    sections: list[Section] = []
    for dataset in [*_tables_in(config, "datasets"), *_tables_in(config, "directory")]:
        for subset in _tables_in(dataset, "subsets") or [{}]:
            inherited = config | general | dataset | subset
            sections.append({key: value for key, value in inherited.items() if key not in _NESTED})
    source_keys = (*TABLE_KEYS, *FOLDER_KEYS) if suffix == ".toml" else ("data_root", "dataset_file")
    without_clips = [each for each in sections if not any(isinstance(each.get(key), str) for key in source_keys)]
    if len(without_clips) == len(sections):
        return []
    if without_clips:
        keys = shorten(", ".join(without_clips[0]), 300)
        raise RequestError(
            f"A dataset in {document.name} names no folder or table. Its keys are: {keys}. Give it one of "
            f"{', '.join(source_keys)}, or remove it."
        )
    return sections


def _tables_in(config: Section, name: str) -> list[dict[str, Any]]:
    return [each for each in config[name] if isinstance(each, dict)] if isinstance(config.get(name), list) else []


class _Dataset:
    """One dataset of a config. Its entries are named relative to the config's folder."""

    def __init__(self, config: InputFile, section: Section, reader: InputReader) -> None:
        self._config, self._section, self._reader = config, section, reader

    def entries(self) -> Iterator[Entry]:
        section = self._section
        prefix = str(section.get("caption_prefix") or section.get("id_token") or "")
        if prefix and "path" not in section:  # diffusion-pipe adds no space
            prefix += " "
        suffix = f" {section['caption_suffix']}" if section.get("caption_suffix") else ""
        for entry in self._listed() if any(key in section for key in TABLE_KEYS) else self._in_folder():
            if entry.is_unused:
                yield entry
                continue
            captions = entry.captions or ((str(section["class_tokens"]),) if section.get("class_tokens") else ())
            if section.get("remove_common_llm_caption_prefixes"):
                captions = tuple(_CAPTIONER_OPENING.sub("", each) for each in captions)
            yield replace(entry, captions=tuple(f"{prefix}{each}{suffix}" for each in captions))

    def _listed(self) -> list[Entry]:
        """A table's paths start from the dataset's folder, or else the working directory, the table or the config."""
        written = next(str(self._section[key]) for key in TABLE_KEYS if key in self._section)
        (found,) = listed_entries(self._config.folder, [ListedClip(self._located(written), ())])
        if found.file is None:
            raise self._missing(written)
        folder = posixpath.dirname(found.file_name)
        table = InputTable(
            InputFile(posixpath.basename(found.file_name), found.file, self._folder(folder)), self._reader
        )
        own = [self._located(str(self._section[key])) for key in FOLDER_KEYS if key in self._section]
        names, entries = next(table.ways_to_paths(), None), list[Entry]()
        roots = own or [*[self._located(".")] * self._is_on_disk, ".", folder]
        for at, root in enumerate(roots if names else (), 1):
            entries = prefix_names(
                root, table.entries(names or [], self._reader.media_root(self._folder(root)), search=at == len(roots))
            )
            if any(entry.file and not entry.is_unused for entry in entries):
                break
        return entries or table.prompts()

    def _in_folder(self) -> list[Entry]:
        key = next(key for key in FOLDER_KEYS if key in self._section)
        relative = self._located(written := str(self._section[key]))
        if not written or not (folder := self._folder(relative)).files:
            if key != "data_root" or not re.fullmatch(r"[\w.-]+/[\w.-]+", written):
                raise self._missing(written)
            raise RequestError(
                f"{self._config.name} names {written}, which is no folder. If it is on the Hub, give --input hf://datasets/{written}."
            )
        if key == "data_root" or (
            key == "path" and any(name == "captions.json" or name.endswith(".tar") for name in folder.files)
        ):
            return prefix_names(relative, read_input(LayoutInput(folder, self._reader)))
        kinds = {"video_directory": False, "image_directory": True, "image_dir": True}
        if self._section.get("frame_buckets") == [1]:  # diffusion-pipe then leaves out every video
            kinds["path"] = True
        own = {
            name: file
            for name, file in folder.files.items()
            if "/" not in name and (not is_media(name) or kinds.get(key) in (None, suffix_of(name) in IMAGE_SUFFIXES))
        }
        chosen = str(self._section.get("caption_extension") or (".caption" if key == "image_dir" else ".txt")).lower()
        suffixes = list(dict.fromkeys([chosen if "." in chosen else f".{chosen}", *CAPTION_SUFFIXES]))
        entries = Sidecars(Folder("", ArchiveMembers(own)), suffixes).entries(self._reader)
        media = {name: file for name, file in folder.files.items() if is_media(name) or name in own}
        return prefix_names(relative, entries + unused_among(media, entries, self._reader))

    @property
    def _is_on_disk(self) -> bool:
        return self._config.folder.members is None and is_local(self._config.folder.location)

    def _located(self, path: str) -> str:
        """Spell a path from the config's folder. The trainers start from the working directory, so that comes first."""
        path = path.replace("\\", "/")
        if self._is_on_disk and is_local(path) and exists(path := os.path.expanduser(path)):
            return posixpath.relpath(os.path.abspath(path), self._config.folder.location)
        return posixpath.normpath(path) if is_local(path) else path.rstrip("/")

    def _folder(self, relative: str) -> Folder:
        return self._config.folder.below(relative) if is_local(relative) else Folder(relative)

    def _missing(self, path: str) -> RequestError:
        return RequestError(
            f"{self._config.name} names {path or 'no path'}, which is empty, or neither in the working "
            "directory nor beside it. Correct the path."
        )


LAYOUT = Layout(_read, order=40)

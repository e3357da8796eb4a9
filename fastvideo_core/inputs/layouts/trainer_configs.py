"""Lists the clips that a dataset file of musubi-tuner, diffusion-pipe, ai-toolkit, kohya or finetrainers names.

The file's other keys, such as sizes and lengths, are translated in `inputs.trainers`.
"""

import os
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from fastvideo_core.config.file import parse_yaml
from fastvideo_core.downsample import shorten
from fastvideo_core.errors import RequestError
from fastvideo_core.files.archives import ArchiveMembers
from fastvideo_core.files.listing import Folder, exists
from fastvideo_core.files.locations import is_local, join
from fastvideo_core.files.text import parse_json, storable
from fastvideo_core.inputs.captions.sidecars import Sidecars
from fastvideo_core.inputs.detect import prefix_names, read_input
from fastvideo_core.inputs.entry import (
    CAPTION_SUFFIXES,
    Entry,
    InputFile,
    InputReader,
    Layout,
    LayoutInput,
    is_image,
    is_media,
    suffix_of,
)
from fastvideo_core.inputs.file_lookup import ListedClip, find_listed_files
from fastvideo_core.inputs.samples.folder_settings import FolderSettings
from fastvideo_core.inputs.tables.table import InputTable
from fastvideo_core.inputs.trainers.keys import FOLDER_KEYS, TABLE_KEYS, TrainerConfig, TrainerDataset

Section = Mapping[str, Any]  # the keys of one dataset in a config

DATASET_FILE_SUFFIXES = (".toml", ".yaml", ".yml")  # of the files that are looked for in a folder

_CONFIG_SUFFIXES = (*DATASET_FILE_SUFFIXES, ".ini", ".cfg", ".conf")
_SECTION_KEYS = ("general", "datasets", "subsets", "directory")
_MAX_CONFIG_BYTES = 1 << 20
# The openings that finetrainers takes off a caption with remove_common_llm_caption_prefixes.
_CAPTIONER_OPENING = re.compile(
    r"^(In the (video|clip),|In this video( clip)?,|Caption:|((This|The) (video|clip|image|picture)|The animation) "
    r"(shows|depicts|features|captures|highlights|introduces|presents))\s*"
)


def _read(source: LayoutInput) -> list[Entry] | None:
    document = source.document or _only_config(source)
    if not document:
        return None
    sections = _dataset_sections(document, source.reader)
    if not sections:
        if source.document and suffix_of(document.name) in _CONFIG_SUFFIXES:
            raise _not_a_dataset_file_error(document)
        return None
    entries: list[Entry] = []
    datasets: list[TrainerDataset] = []
    for section in sections:
        reader = _DatasetReader(document, section, source.reader)
        listed = list(reader.entries())
        dataset = reader.dataset(listed)
        earlier = set(map(_identity, entries))  # a folder that is named twice gets both datasets' settings
        added = [entry for entry in listed if _identity(entry) not in earlier]
        if any(other.clips == dataset.clips for other in datasets) and any(entry.captions for entry in added):
            message = f"{dataset.name} is listed with different captions, and each gets every one of its settings."
            added.append(Entry.notice(document.name, message))
        datasets.append(dataset)
        entries += added
    notice = "its sizes, lengths and repeats apply where it is the input of preprocess."
    return [*entries, Entry(storable(document.name), (), problem=TrainerConfig("notice", notice, tuple(datasets)))]


def _identity(entry: Entry) -> object:
    details = entry.details
    return entry.file_name, entry.captions, entry.problem, details.span, details.crop, details.table, details.control


def _not_a_dataset_file_error(document: InputFile) -> RequestError:
    return RequestError(
        f"{document.name} is a config, but no dataset file of musubi-tuner, diffusion-pipe, kohya or finetrainers, and "
        "no job of ai-toolkit that has datasets. Give such a file, or the folder of clips, as --input."
    )


def is_dataset_file(document: InputFile, reader: InputReader) -> bool:
    return bool(_dataset_sections(document, reader))


def _only_config(source: LayoutInput) -> InputFile | None:
    """Find a folder's one dataset file. Return None if the folder has caption files or tables to read instead."""
    documents = [source.at(name) for name in source.top.values() if suffix_of(name) in DATASET_FILE_SUFFIXES]
    preferred_suffixes = (*CAPTION_SUFFIXES, ".csv", ".jsonl", ".parquet")
    if not documents or any(suffix_of(name) in preferred_suffixes for name in source.files):
        return None
    documents = [document for document in documents if is_dataset_file(document, source.reader)]
    if len(documents) > 1:
        names = ", ".join(document.name for document in documents[:5])
        raise RequestError(f"The input holds several dataset files ({names}). Give one as --input.")
    return documents[0] if documents else None


def _dataset_sections(document: InputFile, reader: InputReader) -> list[Section]:
    """List the config's datasets, each with the keys that it inherits."""
    suffix = suffix_of(document.name)
    if suffix not in (*DATASET_FILE_SUFFIXES, ".json") or document.file.size > _MAX_CONFIG_BYTES:
        return []
    text = reader.text(document.name, document.file)
    if suffix in (".yaml", ".yml"):
        return _ai_toolkit_sections(parse_yaml(text, document.name), document) if "folder_path" in text else []
    if suffix == ".json" and '"datasets"' not in text:
        return []
    try:
        config = tomllib.loads(text) if suffix == ".toml" else parse_json(text, document.name)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RequestError(f"{document.name} is not valid TOML ({error}). In a Windows path, write / for \\.") from None
    except RequestError:  # not one JSON value; it may be a JSON Lines table
        return []
    if not isinstance(config, dict):
        return []
    if "job" in config and "config" in config:
        if sections_of_job := _ai_toolkit_sections(config, document):
            return sections_of_job
        raise _not_a_dataset_file_error(document)
    general = config["general"] if isinstance(config.get("general"), dict) else {}
    sections: list[Section] = []
    for dataset in [*_sections_in(config, "datasets"), *_sections_in(config, "directory")]:
        for subset in _sections_in(dataset, "subsets") or [{}]:
            inherited = config | general | dataset | subset
            sections.append({key: value for key, value in inherited.items() if key not in _SECTION_KEYS})
    source_keys = (*TABLE_KEYS, *FOLDER_KEYS) if suffix == ".toml" else ("data_root", "dataset_file")
    return _with_clips(sections, source_keys, document)


def _ai_toolkit_sections(job: Any, document: InputFile) -> list[Section]:
    """List the datasets of an ai-toolkit job, with that trainer's defaults and what they take from their process."""
    config = job.get("config") if isinstance(job, dict) else None
    sections: list[Section] = []
    for process in _sections_in(config, "process") if isinstance(config, dict) else ():
        train = process["train"] if isinstance(process.get("train"), dict) else {}
        inherited = {key: train.get(key) for key in ("batch_size", "reg_weight")}
        inherited["trigger_word"] = process.get("trigger_word")
        for dataset in _sections_in(process, "datasets"):
            keys = {str(key): value for key, value in (*inherited.items(), *dataset.items()) if value is not None}
            sizes = keys.pop("resolution", 512)
            keys["resolutions"] = sizes if isinstance(sizes, list) else [sizes]
            keys["enable_bucket"] = keys["bucket_no_upscale"] = keys.pop("buckets", True)
            sections.append({"num_frames": 1} | keys)
    return _with_clips(sections, ("folder_path",), document)


def _with_clips(sections: list[Section], source_keys: tuple[str, ...], document: InputFile) -> list[Section]:
    """Return the sections if each names its clips with one of `source_keys`, and nothing if none does."""
    without_clips = [
        section for section in sections if not any(isinstance(section.get(key), str) for key in source_keys)
    ]
    if len(without_clips) == len(sections):
        return []
    if without_clips:
        keys = shorten(", ".join(without_clips[0]), 300)
        raise RequestError(
            f"A dataset in {document.name} names no folder or table. Its keys are: {keys}. Give it one of "
            f"{', '.join(source_keys)}, or remove it."
        )
    return sections


def _sections_in(config: Section, name: str) -> list[dict[str, Any]]:
    """Return the mappings that are listed under the key `name`, which TOML writes as [[name]]."""
    return [table for table in config[name] if isinstance(table, dict)] if isinstance(config.get(name), list) else []


@dataclass
class _DatasetReader:
    """Lists the clips of one dataset in a config. The entries are named relative to the config's folder."""

    _config: InputFile
    _section: Section
    _reader: InputReader

    def dataset(self, entries: list[Entry]) -> TrainerDataset:
        """Describe the dataset, given its `entries`."""
        section = self._section
        if self._table:
            clips = FolderSettings.model_construct(path=self._location(self._table))
        else:
            key = next(key for key in FOLDER_KEYS if key in section)
            path = self._location(str(section[key]))
            clips = FolderSettings.model_construct(path=None if path == "." else path, only=self._only(key))
        mask_path = self._location(str(section["mask_path"])) if section.get("mask_path") else None
        has_videos = any(not entry.is_unused and not is_image(entry.file_name) for entry in entries)
        return TrainerDataset(storable(self._config.name), section, clips, mask_path, has_videos)

    @property
    def _table(self) -> str | None:
        return next((str(self._section[key]) for key in TABLE_KEYS if key in self._section), None)

    def entries(self) -> Iterator[Entry]:
        """Yield the dataset's entries, with its prefix and suffix added to each caption."""
        section = self._section
        prefix = str(section.get("caption_prefix") or section.get("id_token") or "")
        if prefix and "path" not in section:  # `path` marks diffusion-pipe, which adds no space after the prefix
            prefix += " "
        suffix = f" {section['caption_suffix']}" if section.get("caption_suffix") else ""
        default_caption = section.get("class_tokens") or section.get("default_caption")
        if not default_caption and section.get("trigger_word") and not section.get("is_reg"):
            default_caption = "[trigger]"  # ai-toolkit trains an uncaptioned clip on the word alone
        table = self._table and self._location(self._table)
        for entry in self._read_table(self._table) if self._table is not None else self._read_folder():
            if entry.is_unused:
                yield entry
                continue
            captions = entry.captions or ((str(default_caption),) if default_caption else ())
            if section.get("remove_common_llm_caption_prefixes"):
                captions = tuple(_CAPTIONER_OPENING.sub("", caption) for caption in captions)
            captions = tuple(f"{prefix}{caption}{suffix}" for caption in captions)
            yield replace(entry, captions=captions, details=entry.details._replace(table=table))

    def _read_table(self, path: str) -> list[Entry]:
        """Read the dataset's table, whose paths are relative to the dataset's folder.

        Without such a folder, the working directory, the config's folder and the table's folder are tried in turn.
        """
        (found,) = find_listed_files(self._config.folder, [ListedClip(self._resolve(path), ())])
        if found.file is None:
            raise self._missing_error(path)
        table_folder, table_name = posixpath.split(found.file_name)
        table = InputTable(InputFile(table_name, found.file, self._folder(table_folder)), self._reader)
        path_columns = next(table.path_column_choices(), None)
        if not path_columns:
            return table.prompts()
        roots = [self._resolve(str(self._section[key])) for key in FOLDER_KEYS if key in self._section]
        if not roots:
            roots = [self._resolve("."), ".", table_folder] if self._config.folder.is_on_disk else [".", table_folder]
        for number, root in enumerate(roots, 1):
            media_root = self._reader.media_root(self._folder(root))
            is_last_root = number == len(roots)
            entries = prefix_names(root, table.entries(path_columns, media_root, search=is_last_root))
            if any(entry.file and not entry.is_unused for entry in entries):
                break
        return entries or table.prompts()

    def _read_folder(self) -> list[Entry]:
        """Read the dataset's folder as its own trainer would. Most take only the top level, and one type of media."""
        key = next(key for key in FOLDER_KEYS if key in self._section)
        path = str(self._section[key])
        relative = self._resolve(path)
        folder = self._folder(relative)
        if not path or not folder.files:
            if key != "data_root" or not re.fullmatch(r"[\w.-]+/[\w.-]+", path):  # not a Hub id, owner/name
                raise self._missing_error(path)
            raise RequestError(
                f"{self._config.name} names {path}, which is no folder. If it is on the Hub, give --input hf://datasets/{path}."
            )
        has_listing = key == "path" and any(name == "captions.json" or name.endswith(".tar") for name in folder.files)
        if key == "data_root" or has_listing:  # finetrainers, or diffusion-pipe with captions.json or tars
            return prefix_names(relative, read_input(LayoutInput(folder, self._reader)))
        files = {name: file for name, file in folder.files.items() if self._reads(key, name)}
        given = (self._section.get(name) for name in ("caption_extension", "caption_type", "caption_ext"))
        suffix = str(next(filter(None, given), ".caption" if key == "image_dir" else ".txt")).lower()
        suffixes = list(dict.fromkeys([suffix if "." in suffix else f".{suffix}", *CAPTION_SUFFIXES]))
        entries = Sidecars(Folder("", ArchiveMembers(files)), suffixes).entries(self._reader)
        media = {name: file for name, file in folder.files.items() if is_media(name) or name in files}
        return prefix_names(relative, entries + self._reader.unused_among(media, entries))

    def _reads(self, folder_key: str, name: str) -> bool:
        """Tell whether the trainer reads this file of the folder that `folder_key` names."""
        *subfolders, _ = name.split("/")
        if subfolders and (folder_key != "folder_path" or subfolders[-1] == "_controls"):
            return False  # only ai-toolkit reads subfolders, except those of its own control images
        return not is_media(name) or self._only(folder_key) in (None, "photos" if is_image(name) else "videos")

    def _only(self, folder_key: str) -> Literal["photos", "videos"] | None:
        """Return the one kind of file that the trainer reads in the folder, or None if it reads both."""
        section = self._section
        if folder_key == "path":  # diffusion-pipe
            return "photos" if section.get("frame_buckets") == [1] else None
        if folder_key == "folder_path":  # ai-toolkit
            return "photos" if section.get("num_frames") == 1 and not section.get("auto_frame_count") else None
        if folder_key == "data_root":  # finetrainers
            return None
        return "videos" if folder_key == "video_directory" else "photos"

    def _location(self, path: str) -> str:
        """Return where one of the config's paths leads. Within an archive, that is a name relative to the config."""
        relative = self._resolve(path)
        folder = self._config.folder
        return join(folder.location, relative) if is_local(relative) and not folder.members else relative

    def _resolve(self, path: str) -> str:
        """Make a path relative to the config's folder. The working directory is tried first, as the trainers do."""
        path = path.replace("\\", "/")
        if self._config.folder.is_on_disk and is_local(path):
            path = os.path.expanduser(path)
            if exists(path):
                return posixpath.relpath(os.path.abspath(path), self._config.folder.location)
        return posixpath.normpath(path) if is_local(path) else path.rstrip("/")

    def _folder(self, relative: str) -> Folder:
        return self._config.folder.below(relative) if is_local(relative) else Folder(relative)

    def _missing_error(self, path: str) -> RequestError:
        return RequestError(
            f"{self._config.name} names {path or 'no path'}, which is empty, or neither in the working "
            "directory nor beside it. Correct the path."
        )


LAYOUT = Layout(_read, order=40)

"""Finds each clip's mask, and keeps masks from being taken for clips."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastvideo_core.errors import RequestError
from fastvideo_core.files.file import File
from fastvideo_core.files.listing import Folder, case_folded
from fastvideo_core.files.rejections import Failure, Reason, Rejection
from fastvideo_core.inputs.entry import Entry, Unused, is_image, is_media
from fastvideo_core.inputs.file_lookup import video_from_frames
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.folders import Treatment, Treatments

STRAY_MASK = Unused("mask")

_USUAL_FOLDER = re.compile(r"(?:^|[/_ -])masks?/", re.IGNORECASE)
_USUAL_ENDING = re.compile(r"[-_.]mask(label)?(?=\.\w+$)", re.IGNORECASE)  # OneTrainer writes a-masklabel.png


class _MaskFolder:
    """The pictures, videos and folders of frames below one `mask_path`, by their paths without suffixes."""

    def __init__(self, location: str) -> None:
        self._files = defaultdict[str, dict[str, File]](dict)
        self._frames = defaultdict[str, dict[str, File]](dict)
        for name, file in Folder(location).files.items():
            if is_media(name):
                self._files[_without_suffix(name)][name] = file
            if is_image(name):
                self._frames[case_folded(posixpath.dirname(name))][posixpath.basename(name)] = file
        self.is_empty = not self._files

    def find(self, clip_name: str) -> File | Rejection | None:
        """Find the mask of a/b.mp4 as a/b, or else as b."""
        parts = _without_suffix(clip_name).split("/")
        for stem in ("/".join(parts[start:]) for start in range(len(parts))):
            files = self._files.get(stem, {})
            same_kind = {name: file for name, file in files.items() if is_image(name) == is_image(clip_name)}
            candidates = same_kind or files
            if len(candidates) > 1:
                return Rejection(Reason.BAD_MASK, f"It has several masks: {', '.join(candidates)}. Keep one.")
            if candidates:
                return next(iter(candidates.values()))
            if stem in self._frames and not is_image(clip_name):
                return video_from_frames(self._frames[stem])
        return None


class Masks:
    """The masks of a dataset's clips. Making this lists every `mask_path`."""

    def __init__(self, treatments: Treatments, file_info: FileInfoCache) -> None:
        self._file_info = file_info
        self._treatments = treatments
        locations = dict.fromkeys(treatment.settings.mask_path for treatment in treatments)
        self._folders = {location: _MaskFolder(location) for location in locations if location}

    def of(self, entry: Entry, treatment: Treatment) -> File | Rejection | None:
        location = treatment.settings.mask_path
        return self._folders[location].find(entry.file_name) if location else None

    def without_masks(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Drop the files of each `mask_path`, and mark those that look like masks of no `mask_path` as unused."""
        if self._folders:
            entries = [entry for entry in entries if not self._folder_holding(entry)]
        return with_stray_masks_unused(entries, self._file_info)

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuse a `mask_path` that is missing, has a mask for none of its clips, or has one that two clips take."""
        found = Counter[str]()
        owners = dict[File, str]()
        example = {}
        for entry in self.without_masks(entries) if self._folders else ():
            for treatment in () if entry.is_unused else self._treatments.of(entry):
                if location := treatment.settings.mask_path:
                    mask = self.of(entry, treatment)
                    found[location] += bool(mask)
                    if isinstance(mask, File) and owners.setdefault(mask, entry.file_name) != entry.file_name:
                        raise RequestError(
                            f"{mask.url} could be the mask of {owners[mask]} or of {entry.file_name}. Rename one of "
                            "the two, or repeat the clips' folders within the masks' folder, as in masks/photos/1.png."
                        )
                    example[location] = posixpath.splitext(posixpath.basename(entry.file_name))[0]
        for location, folder in self._folders.items():
            if folder.is_empty:
                raise RequestError(f"The mask_path {location} does not exist, or has no picture or video. Correct it.")
            holds_clips = any(entry.captions and self._folder_holding(entry) == location for entry in entries)
            if holds_clips and not found[location]:
                raise RequestError(f"The mask_path {location} holds the clips. Move the masks into a folder apart.")
            if location in example and not found[location]:
                raise RequestError(
                    f"The mask_path {location} has no mask of any clip. A mask must have its clip's name, such as "
                    f"{example[location]}.png."
                )

    def _folder_holding(self, entry: Entry) -> str | None:
        url = entry.file.url if entry.file else ""
        return next((location for location in self._folders if url.startswith(f"{location}/")), None)


def with_stray_masks_unused(entries: Sequence[Entry], file_info: FileInfoCache) -> Sequence[Entry]:
    """Mark the uncaptioned files that are masks by both their names and their pixels.

    Names alone do not tell, since face_masks/1.mp4 beside hats/1.mp4 may be footage.
    """
    suspects = [entry for entry in entries if _may_be_mask(entry)]
    if not suspects:
        return entries
    outcomes = file_info.could_be_masks([entry.file for entry in suspects if entry.file])
    changed = dict[int, Entry]()
    plain = []
    for entry, outcome in zip(suspects, outcomes, strict=True):
        if isinstance(outcome, Failure):  # it may be a mask, so it must wait until it can be read
            changed[id(entry)] = replace(entry, file=None, problem=outcome)
        elif outcome is True:
            plain.append(entry)
    for entry in _masks_of_clips(plain, entries):
        changed[id(entry)] = replace(entry, problem=STRAY_MASK)
    return [changed.get(id(entry), entry) for entry in entries]


def _masks_of_clips(suspects: Sequence[Entry], entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the suspects that are named for a clip: masks/a.png, masks/a/1.png or a_mask.png.

    If half of a folder's suspects are such masks, so are the others, whose clips were removed or renamed.
    """
    suspect_ids = set(map(id, suspects))
    stems = {_stem(entry.file_name) for entry in entries if not entry.is_unused and id(entry) not in suspect_ids}

    def is_named_for_a_clip(entry: Entry) -> bool:
        return (
            _stem(_USUAL_ENDING.sub("", entry.file_name)) in stems or _stem(posixpath.dirname(entry.file_name)) in stems
        )

    by_folder = defaultdict[str | None, list[Entry]](list)
    for entry in suspects:
        by_folder[folder_of_stray_mask(entry.file_name)].append(entry)
    for folder, files in by_folder.items():
        named = list(filter(is_named_for_a_clip, files))
        yield from files if folder and 2 * len(named) >= len(files) else named


def folder_of_stray_mask(path: str) -> str | None:
    """Return the innermost folder such as masks/ that holds a file, perhaps in a subfolder."""
    ends = [match.end() for match in _USUAL_FOLDER.finditer(path)]
    return path[: ends[-1] - 1] if ends else None


def _may_be_mask(entry: Entry) -> bool:
    if entry.captions or entry.is_unused or not entry.file:
        return False
    return bool(_USUAL_FOLDER.search(entry.file_name) or _USUAL_ENDING.search(entry.file_name))


def _stem(name: str) -> str:
    return posixpath.basename(_without_suffix(name))


def _without_suffix(name: str) -> str:
    return case_folded(posixpath.splitext(name)[0] if is_media(name) else name)

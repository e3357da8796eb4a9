"""Decides which settings each clip of an input gets: those of its item of `folders`, or else the dataset's.

A `Treatment` is one folder at one size. A clip gives samples under each of its treatments.

A clip at several sizes is several rows, but a repeat adds no row. A shard's index records each row's repeats and its
mark for regularisation. Changing these rewrites the shard from its stored tensors, and encodes nothing.
"""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastvideo_core.errors import RequestError
from fastvideo_core.files.listing import case_folded
from fastvideo_core.inputs.entry import Entry, is_image
from fastvideo_core.inputs.samples.folder_settings import FolderSettings
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.models.geometry import Geometry


@dataclass(frozen=True, eq=False)
class Treatment:
    """One way in which clips become samples."""

    folder: FolderSettings
    settings: ScreeningSettings  # the dataset's, with the folder's own in their place
    framing: Framing

    @property
    def is_reg(self) -> bool:
        return bool(self.folder.is_reg)


class Treatments:
    """A dataset's treatments. Making this refuses any size or length that the model cannot take."""

    def __init__(self, settings: ScreeningSettings, geometry: Geometry) -> None:
        self._of_rest = _treatments_of(FolderSettings(), settings, geometry)
        self._of_folders: list[Treatment] = []
        self._by_path = defaultdict[str, list[Treatment]](list)
        for folder in settings.folders:
            try:
                treatments = _treatments_of(folder, settings, geometry)
            except RequestError as error:
                raise RequestError(f"In folders, for {folder.name}: {error}") from None
            self._of_folders += treatments
            self._by_path[case_folded(folder.path or "")] += treatments

    def __iter__(self) -> Iterator[Treatment]:
        return iter([*self._of_rest, *self._of_folders])

    def of(self, entry: Entry) -> Sequence[Treatment]:
        """Return the treatments of the innermost folder that the entry lies in. A folder may be listed twice."""
        if not self._by_path:
            return self._of_rest
        kind = "photos" if is_image(entry.file_name) else "videos"
        for path in _enclosing_paths(entry):
            treatments = self._by_path.get(case_folded(path), ())
            if fitting := [treatment for treatment in treatments if treatment.folder.only in (None, kind)]:
                return fitting
        return self._of_rest

    def check_all_apply(self, entries: Sequence[Entry]) -> None:
        """Refuse an item of `folders` that no clip gets, since its clips may be getting the dataset's settings."""
        unused = dict.fromkeys(self._of_folders)
        for entry in entries if unused else ():
            if not entry.is_unused:
                for treatment in self.of(entry):
                    unused.pop(treatment, None)
        for treatment in unused:
            raise RequestError(
                f"folders has settings for {treatment.folder.name}, and no clip of the input gets them. Correct the "
                "path, add that folder to input, or remove the item."
            )


def _enclosing_paths(entry: Entry) -> Iterator[str]:
    """Yield the paths by which `folders` may name an entry, from the innermost. The last is "", the whole input."""
    if entry.details.table:
        yield entry.details.table
    paths = [entry.file_name]
    if entry.file and entry.file.offset is None and not entry.file.archive:
        paths.append(entry.file.url)
    while paths:
        yield from paths
        paths = [folder for path in paths if (folder := posixpath.dirname(path)) not in ("", path)]
    yield ""


def _treatments_of(folder: FolderSettings, dataset: ScreeningSettings, geometry: Geometry) -> list[Treatment]:
    """Return one treatment for each of a folder's sizes."""
    values = folder.overrides
    if folder.max_height or folder.max_width:
        default = Framing(dataset, geometry, dataset.seed)
        values = {"max_height": default.height, "max_width": default.width} | values | {"resolutions": ()}
    if folder.num_frames:
        values.setdefault("frame_buckets", tuple(size for size in dataset.frame_buckets if size < folder.num_frames))
    if folder.is_reg:  # a mask of the subject that has the same name would not belong to such a clip
        values.setdefault("mask_path", None)
    settings = dataset.model_copy(update=values)
    at_each_size = [settings.model_copy(update={"resolutions": (size,)}) for size in settings.resolutions]
    return [Treatment(folder, each, Framing(each, geometry, dataset.seed)) for each in at_each_size or [settings]]

"""Keeps track of a run's models, of what they must compute for the clips, and of the results and failures so far."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.clip_finder import SourceVideo
from fastvideo_core.curation.duplicates import is_compared
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.settings import PHOTO_INSTRUCTION, VIDEO_INSTRUCTION, CurationSettings, ModelKind
from fastvideo_core.curation.worker import WorkItem, read_annotation
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.file import File
from fastvideo_core.models.hub import HubUnreachableError
from fastvideo_core.models.vision import VisionModel


class ModelResults:
    """A result is a file's digest, an embedding, a caption or a caption's `Rejection`. Keys are `WorkItem.key`."""

    def __init__(self, settings: CurationSettings, folder: CurationFolder, videos: Mapping[str, SourceVideo]) -> None:
        self._settings = settings
        self._folder = folder
        self._videos = videos
        self.by_key = dict[str, Any]()
        self.failures_by_key = dict[str, str]()
        self.last_failure = ""
        self.endpoint_model = ""
        self.models: dict[ModelKind, VisionModel] = {}
        self.unreachable: dict[ModelKind, str] = {}  # for each model that cannot be had without a network, why not
        for kind, path in settings.model_paths.items():
            try:
                self.models[kind] = VisionModel.pinned(path, settings.cache)
            except HubUnreachableError as error:
                self.unreachable[kind] = str(error)

    def items(self, kind: ModelKind, clips: Sequence[CuratedClip]) -> dict[int, WorkItem]:
        """Return a work item for each clip to embed or caption, by the clip's index, and load their stored results."""
        if kind not in self.models and not (kind == "caption" and self._settings.captioner):
            return {}
        items = {}
        for index, clip in enumerate(clips):
            video = self._videos.get(clip.file_name)
            if self._is_wanted(kind, clip) and video and video.file and clip.shot is not None:
                items[index] = WorkItem(video.file, self._annotation_of(kind, clip, video.file))
        self.load(items.values())
        return items

    def load(self, items: Iterable[WorkItem]) -> None:
        """Read the results that are stored for these items."""
        unread = [item.annotation for item in self.missing(items) if item.annotation]
        stored = zip(unread, map_small_requests(partial(read_annotation, self._folder), unread), strict=True)
        self.by_key |= {annotation.name: value for annotation, value in stored if value is not None}

    def missing(self, items: Iterable[WorkItem]) -> list[WorkItem]:
        """List the items without a result, each only once."""
        return list({item.key: item for item in items if item.key not in self.by_key}.values())

    def failure_message(self, key: str) -> str:
        return self.failures_by_key.get(key) or self.last_failure or "It was not reached."

    def _is_wanted(self, kind: ModelKind, clip: CuratedClip) -> bool:
        if kind == "caption":
            protected_authors = ("user",) if self._settings.recaption else ("user", "input")
            return clip.keep and clip.caption_by not in protected_authors
        return clip.keep or (kind == "embedding" and self._settings.finds_crops and is_compared(clip))

    def _annotation_of(self, kind: ModelKind, clip: CuratedClip, file: File) -> Annotation:
        """Identify a clip's embedding or caption by the model and the settings that go into its cache key."""
        model = self.models[kind].key if kind in self.models else self.endpoint_model
        if kind != "caption":
            return Annotation.embedding(clip.digest, kind, model, clip.range, clip.crop)
        region = {"range": clip.range, "crop": clip.crop}
        is_photo = not clip.range and not file.pictures  # an image sequence has no range either
        instruction = self._settings.caption_instruction
        if is_photo and instruction == VIDEO_INSTRUCTION:  # a prompt that the user has set applies to photos too
            instruction = PHOTO_INSTRUCTION
        limits = {"frames": self._settings.caption_frames, "tokens": self._settings.caption_tokens}
        return Annotation(clip.digest, "caption", {"model": model, **limits, "instruction": instruction, **region})

"""What an actor does for a curation. Each annotation is stored as soon as it is made."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from PIL import Image

from fastvideo_core.curation.clip import TimeRange
from fastvideo_core.curation.folder import DIGEST_LENGTH, Annotation, CurationFolder, miniatures_annotation
from fastvideo_core.curation.scan import SCORERS, require_opencv
from fastvideo_core.curation.settings import CurationSettings
from fastvideo_core.curation.vision_models import (
    Embedder,
    Endpoint,
    LocalCaptioner,
    VisionModel,
    read_annotation,
    write_caption,
)
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.backoff import describe_error, is_storage_error
from fastvideo_core.files.fetch import concurrently, content_digest, local_copy_of
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, RejectedError, Rejection
from fastvideo_core.inputs.captions.replies import ask_for_caption
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.probe import Crop, Window
from fastvideo_core.process.scratch import ScratchFolder

Step = Literal["scan", "embed", "caption"]

_FRAME_SIDE = 672
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class WorkItem:
    """A file to scan; or with an `annotation`, a clip of one to embed or to caption."""

    file: File
    annotation: Annotation | None = None

    @property
    def key(self) -> str:
        return self.annotation.name if self.annotation else self.file.fingerprint


@dataclass(frozen=True)
class Done:
    """An item's result: a digest, an embedding, a caption, or the `Rejection` of a reply that is no caption."""

    value: Any
    was_decoded: bool


class Annotator:
    """Scans videos, and embeds or captions clips. An item that fails costs only itself."""

    def __init__(self, settings: CurationSettings, models: Mapping[Step, VisionModel]) -> None:
        self._settings, self._models, self._folder = settings, models, CurationFolder(settings.output_dir)
        self._decoders, self.samples_done = Decoders(settings.decode_timeout), 0

    def close(self) -> None:
        self._decoders.close()

    def annotate(self, step: Step, items: Sequence[WorkItem]) -> list[Done | Failure]:
        if step == "scan":
            return [self._attempt(self._scan, item) for item in items]
        threads = _REQUESTS_AT_ONCE if step == "caption" and self._settings.has_endpoint else 1
        return concurrently(lambda item: self._attempt(self._describe, item), items, threads)

    def _attempt(self, work: Callable[[WorkItem], Done], item: WorkItem) -> Done | Failure:
        try:
            return work(item)
        except RejectedError as error:
            return Failure(error.rejection.detail)
        except Exception as error:
            if isinstance(error, RequestError) or not (isinstance(error, FvflowError) or is_storage_error(error)):
                raise
            return Failure(str(error) if isinstance(error, FvflowError) else describe_error(error))
        finally:
            self.samples_done += 1

    def _scan(self, item: WorkItem) -> Done:
        require_opencv()  # this node may lack what the driver has
        from fastvideo_core.curation.scanner import PictureFiles, scan_video

        settings, folder = self._settings, self._folder
        with local_copy_of(item.file, settings.cache) as file, ExitStack() as cleanup:
            digest = content_digest(file, settings.cache)[:DIGEST_LENGTH]
            scorers = {name: SCORERS.load(name) for name in settings.scorer_bounds}
            wanted = {name: Annotation.scores(digest, name, each.version) for name, each in scorers.items()}
            scorers = {name: each for name, each in scorers.items() if folder.read(wanted[name]) is None}
            if not scorers and folder.read_scan(digest, needs_samples=settings.needs_samples):
                return Done(digest, was_decoded=False)
            stored = Annotation.pictures(digest), miniatures_annotation(digest)
            scratch = cleanup.enter_context(ScratchFolder())
            pictures = [cleanup.enter_context((scratch / each.kind).open("wb")) for each in stored]
            files = PictureFiles(*pictures) if settings.needs_samples else None
            scan, scores = scan_video(self._decoders, file, files, scorers)
            for written, annotation in zip(pictures, stored, strict=True):
                if written.tell():
                    written.flush()
                    folder.storage.upload(scratch / annotation.kind, folder.path_of(annotation))
        for name, values in scores.items():
            folder.write(wanted[name], np.array(values, np.float32))
        folder.storage.write(
            folder.path_of(Annotation.scan(digest, has_samples=settings.needs_samples)), scan.as_bytes()
        )
        return Done(digest, was_decoded=True)

    def _describe(self, item: WorkItem) -> Done:
        annotation = item.annotation
        assert annotation is not None
        stored = read_annotation(self._folder, annotation)
        if stored is not None:  # by an attempt whose worker then died
            return Done(stored, was_decoded=False)
        asked = annotation.made_by
        frames = self._frames(item.file, asked["range"], asked["crop"], asked["frames"])
        if annotation.kind == "caption":
            return Done(self._caption(annotation, frames), was_decoded=True)
        embedding = self._embedder.embed(frames)
        self._folder.write(annotation, embedding)
        return Done(embedding, was_decoded=True)

    def _caption(self, annotation: Annotation, frames: Sequence[Image.Image]) -> str | Rejection:
        """A reply that is no caption is not stored, so the next run asks again."""
        asked = annotation.made_by
        ask = partial(self._captioner.reply, frames, asked["instruction"], asked["model"])
        try:
            caption = ask_for_caption(ask, asked["instruction"], asked["tokens"])
        except RejectedError as error:
            return error.rejection
        write_caption(self._folder, annotation, caption)
        return caption

    def _frames(self, file: File, span: TimeRange | None, crop: Crop | None, count: int) -> list[Image.Image]:
        """Take frames from the middles of equal parts of the range. A remote video is read in place."""
        frames, file = dict[int, Image.Image](), make_readable(file, self._settings.cache)

        def keep(position: int, _: int, shape: tuple[int, int, int], data: bytearray) -> None:
            frames[position] = image = Image.frombytes("RGB", (shape[1], shape[0]), bytes(data))
            image.thumbnail((_FRAME_SIDE, _FRAME_SIDE))

        window = Window(0, 1, 0, 0, 1, crop=crop)
        if file.pictures:
            file = replace(file, pictures=tuple(evenly_spaced(file.pictures, count)))
            window = replace(window, frames=len(file.pictures))
        elif span:
            part = Fraction(span.end - span.start, 1000 * count)
            window = replace(
                window, frames=count, fps=float(1 / part), origin=Fraction(span.start + 1, 1000) + part / 2
            )
        self._decoders.decode(file, window, keep)
        return list(frames.values())

    @cached_property
    def _captioner(self) -> Endpoint | LocalCaptioner:
        settings = self._settings
        return Endpoint(settings) if settings.has_endpoint else LocalCaptioner(self._models["caption"])

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._models["embed"])

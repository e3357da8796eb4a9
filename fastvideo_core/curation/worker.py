"""The worker that scans videos and embeds or captions clips. Each result is stored as soon as it is made."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

import numpy as np
from PIL import Image

from fastvideo_core.curation.captioners import EndpointCaptioner, LocalCaptioner
from fastvideo_core.curation.clip import TimeRange
from fastvideo_core.curation.folder import DIGEST_LENGTH, Annotation, CurationFolder
from fastvideo_core.curation.scan import SCORERS, SETTINGS
from fastvideo_core.curation.settings import VIDEO_INSTRUCTION, CurationSettings, ModelKind
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.files.archives import make_readable
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.files.fetch import concurrently, content_digest, local_copy_of
from fastvideo_core.files.file import File
from fastvideo_core.files.rejections import Failure, RejectedError, Rejection
from fastvideo_core.inputs.captions.replies import ask_for_caption, caption_or_none, ends_within_a_sentence
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.media.probe import Crop, Window
from fastvideo_core.models.hub import HubUnreachableError
from fastvideo_core.models.vision import PictureEncoder, PictureTextEncoder, VisionModel, mean_direction
from fastvideo_core.process.scratch import ScratchFolder

Step = Literal["scan", "embed", "caption", "check"]

_MAX_FRAME_SIDE = 672
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class WorkItem:
    """A file to scan or, with an `annotation`, a clip of that file to embed or to caption. A text has no file."""

    file: File | None
    annotation: Annotation | None = None

    @property
    def key(self) -> str:
        """What identifies the item within a run: its annotation's name, or for a scan the file's fingerprint."""
        if self.annotation:
            return self.annotation.name
        assert self.file is not None
        return self.file.fingerprint

    @property
    def frames_key(self) -> Hashable:
        """Equal for the items that embed the same frames, with different models."""
        if self.annotation and self.annotation.kind.startswith("embedding"):
            return self.file, self.annotation.parameters["range"], self.annotation.parameters["crop"]
        return self.key


@dataclass(frozen=True)
class WorkResult:
    """An item's result: a digest, an embedding, a caption, or the `Rejection` of a reply that is no caption."""

    value: Any
    was_decoded: bool


class Annotator:
    """Scans videos, and embeds or captions clips. An item that fails does not affect the rest of its batch."""

    def __init__(self, settings: CurationSettings, models: Mapping[ModelKind, VisionModel]) -> None:
        self._settings = settings
        self._models = models
        self._folder = CurationFolder(settings.output_dir)
        self._decoders = Decoders(settings.decode_timeout)
        self._last_frames = lru_cache(1)(self._decode_frames)  # two models embed a clip in turn, from one decode
        self.samples_done = 0

    def close(self) -> None:
        self._decoders.close()

    def annotate(self, step: Step, items: Sequence[WorkItem]) -> list[WorkResult | Failure]:
        if step == "scan":
            return [self._attempt(self._scan, item) for item in items]
        threads = _REQUESTS_AT_ONCE if step == "caption" and self._settings.has_endpoint else 1
        return concurrently(lambda item: self._attempt(self._embed_or_caption, item), items, threads)

    def _attempt(self, work: Callable[[WorkItem], WorkResult], item: WorkItem) -> WorkResult | Failure:
        try:
            return work(item)
        except RejectedError as error:
            return Failure(error.rejection.detail)
        except HubUnreachableError as error:
            return Failure(str(error))
        except RequestError:
            raise
        except FvflowError as error:
            return Failure(str(error))
        except storage_errors() as error:
            return Failure(describe_error(error))
        finally:
            self.samples_done += 1

    def _scan(self, item: WorkItem) -> WorkResult:
        """Scan and score a file, unless those results are stored. Return the digest of the file's content.

        The scan is written last, so a stored scan implies that any previews and miniatures are stored too.
        """
        from fastvideo_core.curation.scanner import PictureFiles, scan_video

        assert item.file is not None
        settings = self._settings
        folder = self._folder
        with local_copy_of(item.file, settings.cache) as file, ExitStack() as cleanup:
            digest = content_digest(file, settings.cache)[:DIGEST_LENGTH]
            scorers = {name: SCORERS.load(name) for name in settings.scorer_bounds}
            score_files = {name: Annotation.scores(digest, name, scorer.version) for name, scorer in scorers.items()}
            scorers = {name: scorer for name, scorer in scorers.items() if folder.read(score_files[name]) is None}
            if not scorers and folder.read_scan(digest, needs_samples=settings.needs_samples):
                return WorkResult(digest, was_decoded=False)
            picture_files = [Annotation(digest, kind, SETTINGS) for kind in ("pictures", "miniatures")]
            scratch = cleanup.enter_context(ScratchFolder())
            streams = [cleanup.enter_context((scratch / annotation.kind).open("wb")) for annotation in picture_files]
            files = PictureFiles(*streams) if settings.needs_samples else None
            scan, scores = scan_video(self._decoders, file, files, scorers)
            for stream, annotation in zip(streams, picture_files, strict=True):
                if stream.tell():  # the scan has written to it
                    stream.flush()
                    folder.storage.upload(scratch / annotation.kind, annotation.path)
        for name, values in scores.items():
            folder.write(score_files[name], np.array(values, np.float32))
        scan_file = Annotation(digest, "scan" if settings.needs_samples else "cuts", SETTINGS)
        folder.storage.write(scan_file.path, scan.as_bytes())
        return WorkResult(digest, was_decoded=True)

    def _embed_or_caption(self, item: WorkItem) -> WorkResult:
        annotation = item.annotation
        assert annotation is not None
        stored = read_annotation(self._folder, annotation)
        if stored is not None:  # an earlier attempt stored it, and then its worker died
            return WorkResult(stored, was_decoded=False)
        request = annotation.parameters
        if item.file is None:
            embedding = self._text_encoder.embed_texts([request["text"]])[0]
        else:
            frames = self._last_frames(item.file, request["range"], request["crop"], request["frames"])
            if annotation.kind == "caption":
                return WorkResult(self._caption(annotation, frames), was_decoded=True)
            encoder = self._picture_encoder if annotation.kind == "embedding" else self._text_encoder
            embedding = mean_direction(encoder.embed(frames))
        embedding = embedding.astype(np.float16)
        self._folder.write(annotation, embedding)
        return WorkResult(embedding, was_decoded=item.file is not None)

    def _caption(self, annotation: Annotation, frames: Sequence[Image.Image]) -> str | Rejection:
        """Ask for a caption and store it. A reply that is no caption is not stored, so the next run asks again."""
        request = annotation.parameters
        ask = partial(self._captioner.reply, frames, request["instruction"], request["model"])
        try:
            caption = ask_for_caption(ask, request["instruction"], request["tokens"])
        except RejectedError as error:
            return error.rejection
        self._folder.write(_validated_annotation(annotation), caption)
        return caption

    def _decode_frames(self, file: File, span: TimeRange | None, crop: Crop | None, count: int) -> list[Image.Image]:
        """Take frames from the middles of equal parts of the range. A remote video is read in place."""
        frames = dict[int, Image.Image]()
        file = make_readable(file, self._settings.cache)

        def keep(position: int, _repeats: int, shape: tuple[int, int, int], data: bytearray) -> None:
            height, width, _ = shape
            frames[position] = image = Image.frombytes("RGB", (width, height), bytes(data))
            image.thumbnail((_MAX_FRAME_SIDE, _MAX_FRAME_SIDE))

        window = Window(start=0, frames=1, height=0, width=0, fps=1, crop=crop)  # as for a photo
        if file.pictures:  # an image sequence
            file = replace(file, pictures=tuple(evenly_spaced(file.pictures, count)))
            window = replace(window, frames=len(file.pictures))
        elif span:
            end = min(span.end, math.ceil(1000 * self._decoders.probe(file).duration))  # a user's may be blank or late
            interval = Fraction(end - span.start, 1000 * count)
            origin = Fraction(span.start + 1, 1000) + interval / 2
            window = replace(window, frames=count, fps=float(1 / interval), origin=origin)
        self._decoders.decode(file, window, keep)
        return list(frames.values())

    @cached_property
    def _captioner(self) -> EndpointCaptioner | LocalCaptioner:
        settings = self._settings
        return EndpointCaptioner(settings) if settings.has_endpoint else LocalCaptioner(self._models["caption"])

    @cached_property
    def _picture_encoder(self) -> PictureEncoder:
        return PictureEncoder(self._models["embedding"])

    @cached_property
    def _text_encoder(self) -> PictureTextEncoder:
        return PictureTextEncoder(self._models["embedding_for_text"])


def read_annotation(folder: CurationFolder, annotation: Annotation) -> Any:
    """Return a stored embedding or caption, or None. Release 0.2.0 stored any reply, so its captions are validated."""
    if annotation.kind != "caption":
        return folder.read(annotation)
    caption = folder.read(_validated_annotation(annotation))
    if caption is not None:
        return caption
    reply = folder.read(annotation)
    if reply is None:
        return None
    instruction = annotation.parameters["instruction"]
    caption = caption_or_none(reply, instruction)
    # Release 0.2.0 did not store why a reply ended. Discard one that stops mid-sentence, since it was truncated.
    if caption and instruction == VIDEO_INSTRUCTION and ends_within_a_sentence(caption):
        return None
    return caption


def _validated_annotation(annotation: Annotation) -> Annotation:
    """Return where a caption is stored once it has been checked to be a caption, and not a refusal or the like."""
    return replace(annotation, parameters={**annotation.parameters, "judged": True})

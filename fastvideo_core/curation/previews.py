"""Builds the animated preview of a clip for the report, from the JPEG pictures that its scan has stored."""

import io
from functools import lru_cache
from itertools import pairwise

from PIL import Image, UnidentifiedImageError

from fastvideo_core.curation.clip import CuratedClip
from fastvideo_core.curation.folder import Annotation, CurationFolder
from fastvideo_core.curation.scan import SAMPLES_PER_SECOND, SETTINGS, V1_SETTINGS, Scan
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.media.encoding import image_uri

_MAX_PICTURES = 12


class Previews:
    """Builds previews without reading the videos. Threads may share one instance."""

    def __init__(self, folder: CurationFolder) -> None:
        self._folder = folder
        self._scan = lru_cache(64)(self._read_scan)

    def of(self, clip: CuratedClip) -> str | None:
        """Return a clip's preview as the data URI of an animated image, or None. A long clip plays faster."""
        if not clip.digest:
            return None
        scan, stored_pictures = self._scan(clip.digest)
        if not scan or not scan.probe or not len(scan.samples):
            return None
        samples = scan.samples_within(*scan.frames_within(clip.range))
        # The JPEGs are stored end to end in one file. These are the byte offsets that bound this clip's JPEGs.
        offsets = [0, *scan.samples["picture_end"].tolist()][samples.start : samples.stop + 1]
        chosen_ranges = evenly_spaced(list(pairwise(offsets)), _MAX_PICTURES)
        try:
            with self._folder.storage.open(stored_pictures.path) as stream:
                stream.seek(offsets[0])
                data = stream.read(offsets[-1] - offsets[0])
            jpegs = (data[low - offsets[0] : high - offsets[0]] for low, high in chosen_ranges)
            pictures = [Image.open(io.BytesIO(jpeg), formats=["JPEG"]).convert("RGB") for jpeg in jpegs]
        except (FileNotFoundError, UnidentifiedImageError):
            return None
        if not pictures:
            return None
        crop = clip.crop
        if crop and crop.x + crop.width <= scan.probe.width and crop.y + crop.height <= scan.probe.height:
            scale = pictures[0].width / scan.probe.width
            left, top, width, height = (round(max(0, length) * scale) for length in crop)
            pictures = [picture.crop((left, top, left + max(1, width), top + max(1, height))) for picture in pictures]
        options = {"duration": 1000 // SAMPLES_PER_SECOND, "quality": 50, "method": 0}
        return image_uri(pictures[0], "WEBP", save_all=True, append_images=pictures[1:], **options)

    def size_of(self, clip: CuratedClip) -> str:
        """Return the width and height of what the clip shows, such as 1280x720, or "" if they are not known."""
        scan = self._scan(clip.digest)[0] if clip.digest else None
        picture = clip.crop or (scan.probe if scan else None)
        return f"{picture.width}x{picture.height}" if picture else ""

    def _read_scan(self, digest: str) -> tuple[Scan | None, Annotation]:
        """Return a video's scan, and the annotation with its JPEGs. Fall back on those that release 0.2.0 stored."""
        if scan := self._folder.read_scan(digest, needs_samples=True):
            return scan, Annotation(digest, "pictures", SETTINGS)
        scan = self._folder.read_scan(digest, needs_samples=True, settings=V1_SETTINGS)
        return scan, Annotation(digest, "pictures", V1_SETTINGS)

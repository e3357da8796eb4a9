"""The store of generated videos. A video is known by a key of all that decides it, and is sampled once.

A store is a folder with up to three files for each key: KEY.mp4, the latents in KEY.safetensors, and KEY.json with the
values of its metrics. A later metric is measured on the decoded latents, so it sees the same frames as the first did.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator
from safetensors.numpy import load, save

from fastvideo_core.errors import RequestError
from fastvideo_core.files.fetch import concurrently
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.metrics import METRICS, Latents, VideoFeature
from fastvideo_core.sampling.video_settings import SamplingSettings


@dataclass(frozen=True)
class VideoRequest:
    """One video that a command needs."""

    key: str
    label: str  # for people, such as "step 500, prompt 2"
    settings: SamplingSettings
    model: Model
    case: Case
    reference_key: str | None = None  # of what the video is compared with
    mp4: str | None = None  # where the mp4 belongs, if not in the store


class VideoRecord(BaseModel):
    """What KEY.json holds: how the video was made, and what has been computed from it."""

    seconds: float = 0  # of sampling, without decoding
    device: str = ""
    variants: dict[str, str] = {}
    tiled: bool = False  # whether it was decoded in tiles
    values: dict[str, Any] = {}  # by NAME:VERSION, followed by the reference's key if the value depends on that

    @model_validator(mode="before")
    @classmethod
    def _with_released_values(cls, stored: Any) -> Any:
        """Release 0.2.0 stored its values at the top level, without versions."""
        if not isinstance(stored, dict) or "values" in stored:
            return stored
        values = {f"{name}:1": [stored[name]] for name in ("detail", "motion") if name in stored}
        values |= {f"{name}:1": stored[name] for name in ("outline", "preview") if name in stored}
        return stored | {"values": values}


def read_record(storage: Storage, key: str) -> VideoRecord | None:
    """A damaged record counts as absent, so that it is made again."""
    try:
        return VideoRecord.model_validate_json(storage.read(f"{key}.json"))
    except (FileNotFoundError, ValidationError):
        return None


@dataclass(frozen=True)
class VideoStore:
    """A store, and what one command wants to know of each of its videos."""

    root: str
    required: Mapping[str, VideoFeature]  # by name, what the command's verdict rests on
    chosen: Mapping[str, VideoFeature]  # by name, the user's --metrics
    needs_latents: bool = False  # whether the verdict reads them

    @classmethod
    def of(
        cls,
        settings: SamplingSettings,
        default_root: str,
        required: Mapping[str, VideoFeature],
        *,
        has_references: bool = False,
        needs_latents: bool = False,
    ) -> "VideoStore":
        chosen = {name: METRICS.load(name) for name in settings.metrics}
        for name, metric in chosen.items():
            if metric.needs_reference and not has_references:
                raise RequestError(
                    f"The metric '{name}' needs references to compare with. Leave it out, or use `fvflow validate` "
                    "on rows that have a video_path."
                )
        return cls(settings.video_store or default_root, required, chosen, needs_latents)

    @property
    def storage(self) -> Storage:
        return Storage(self.root)

    def mp4(self, request: VideoRequest) -> str:
        return request.mp4 or join(self.root, f"{request.key}.mp4")

    def mp4_beside_reference(self, request: VideoRequest) -> str | None:
        return request.reference_key and join(self.root, f"{request.key}-beside-{request.reference_key}.mp4")

    def record(self, request: VideoRequest) -> VideoRecord | None:
        return read_record(self.storage, request.key)

    def write_record(self, request: VideoRequest, record: VideoRecord) -> None:
        self.storage.write(f"{request.key}.json", record.model_dump_json().encode())

    def has_latents(self, request: VideoRequest) -> bool:
        return self.storage.size(f"{request.key}.safetensors") is not None

    def latents(self, request: VideoRequest) -> Latents:
        stored = load(self.storage.read(f"{request.key}.safetensors"))["latents"]
        return stored.astype("float32")  # release 0.2.0 stored float16

    def write_latents(self, request: VideoRequest, latents: Latents) -> None:
        self.storage.write(f"{request.key}.safetensors", save({"latents": latents}))

    def values(self, request: VideoRequest, record: VideoRecord | None) -> dict[str, Any]:
        """Return the stored values of the wanted features, by name."""
        stored = record.values if record else {}
        return {name: stored[entry] for name, entry in self._entries(request).items() if entry in stored}

    def missing_values(self, request: VideoRequest, record: VideoRecord | None) -> dict[str, str]:
        """Return the features that are still to be computed: by name, each one's entry in the record."""
        stored = record.values if record else {}
        return {name: entry for name, entry in self._entries(request).items() if entry not in stored}

    def feature(self, name: str) -> VideoFeature:
        return self.required.get(name) or self.chosen[name]

    def incomplete(self, requests: Sequence[VideoRequest]) -> list[VideoRequest]:
        """Return the requests that lack a file or a value. Each folder is listed once."""
        files = _files_in({self.root, *(parent(request.mp4) for request in requests if request.mp4)})

        def is_complete(request: VideoRequest) -> bool:
            needed = [self.mp4(request), self.mp4_beside_reference(request)]
            if self.needs_latents:
                needed.append(join(self.root, f"{request.key}.safetensors"))
            if not files.issuperset(filter(None, needed)):
                return False
            return not self._entries(request) or not self.missing_values(request, self.record(request))

        answers = concurrently(is_complete, requests)
        return [request for request, is_done in zip(requests, answers, strict=True) if not is_done]

    def _entries(self, request: VideoRequest) -> dict[str, str]:
        entries = {}
        for name, feature in {**self.required, **self.chosen}.items():
            if not feature.needs_reference:
                entries[name] = f"{name}:{feature.version}"
            elif request.reference_key:
                entries[name] = f"{name}:{feature.version}:{request.reference_key}"
        return entries


def file_exists(location: str) -> bool:
    return Storage(parent(location)).size(name_of(location)) is not None


def _files_in(folders: Iterable[str]) -> set[str]:
    return {join(folder, name) for folder in folders for name in Storage(folder).children()}

"""The report's previews of a dataset's rows.

Decoding a row takes the VAE and seconds of imports, so each preview is kept in the cache for later reports.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, Shard, StoredRequest
from fastvideo_core.dataset.metadata_files import Index
from fastvideo_core.dataset.recovery import is_damage
from fastvideo_core.dataset.schemas import Row
from fastvideo_core.downsample import evenly_spaced
from fastvideo_core.errors import FvflowError, WorkError
from fastvideo_core.files.backoff import with_backoff
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.inputs.samples.screening import screen
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.keys import key_of
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.process.lifetime import imports_without_gc
from fastvideo_core.sampling.results import Preview
from fastvideo_core.summary import format_command
from fastvideo_core.version import package_version

if TYPE_CHECKING:
    from fastvideo_core.dataset.parquet import ParquetRows

Value = TypeVar("Value")
Card = dict[str, Any]  # the fields of a `Preview` as JSON, with its `video_uri` in place of its frames


@dataclass(frozen=True)
class ChosenRow:
    shard: Shard
    position: int  # in the shard

    def read(self, storage: Storage, read: Callable[["ParquetRows"], Value]) -> Value:
        """Read from the row's file, and explain any damage."""
        from fastvideo_core.dataset.parquet import ParquetRows  # slow, and many reports show no rows

        @with_backoff
        def attempt() -> Value:
            assert self.shard.file is not None
            with closing(ParquetRows(paths.open_data(storage, self.shard.file), self.shard.name)) as stored:
                try:
                    return read(stored)
                except OSError as error:
                    if is_damage(error):
                        verify = format_command("verify", storage.root)
                        raise WorkError(f"{self.shard.name} is damaged. Run {verify}") from None
                    raise

        return attempt()

    def values(self, storage: Storage, *columns: str) -> list[Any]:
        """Read these columns of the row, without reading any tensor."""
        return self.read(storage, lambda stored: [stored.column(name)[self.position] for name in columns])

    def whole(self, storage: Storage) -> Row:
        return self.read(storage, lambda stored: stored[self.position])


def choose_rows(manifest: Manifest, count: int) -> list[ChosenRow]:
    """Pick `count` evenly spaced rows."""
    shards = [shard for shard in manifest.files.values() if not shard.is_validation and shard.state != "damaged"]
    starts = [0, *itertools.accumulate(shard.rows for shard in shards)]
    located = ((bisect.bisect_right(starts, row) - 1, row) for row in evenly_spaced(range(starts[-1]), count))
    return [ChosenRow(shards[index], row - starts[index]) for index, row in located]


def row_previews(storage: Storage, request: StoredRequest, rows: Sequence[ChosenRow], max_frames: int) -> list[Card]:
    """Return a card for each row. Only the rows that no earlier report has shown are decoded."""
    if request.recipe["schema"] == "text_only":
        return [_as_card(Preview(*row.values(storage, "caption"))) for row in rows]

    settings = ScreeningSettings.stored(request.settings)
    model = open_model(settings.model_path, settings.cache)
    sources: dict[ChosenRow, InputSample | None] = dict.fromkeys(rows)
    if "vae_latent_bytes" in rows[0].read(storage, lambda stored: stored.columns):
        names = {row: row.values(storage, "id", "file_name") for row in rows}
        samples = _source_samples(settings, model, {file_name for _, file_name in names.values()})
        sources = {row: samples.get(id) for row, (id, _) in names.items()}

    shared = [package_version(), model.name, model.repository.stamp(), request.recipe, max_frames]
    keys = {row: f"preview:{key_of(shared, row.shard.sha256, row.position, _version_of(sources[row]))}" for row in rows}
    cards = settings.cache.recall(keys.values())
    if missing := {row: sources[row] for row in rows if keys[row] not in cards}:
        for row, preview in _decode(storage, request, model, missing, max_frames):
            cards[keys[row]] = _as_card(preview)
            has_unread_source = missing[row] and preview.note  # which may be readable next time
            if not has_unread_source:
                settings.cache.remember({keys[row]: cards[keys[row]]})
    return [cards[keys[row]] for row in rows]


def _version_of(source: InputSample | None) -> list[str]:
    """Return what changes when the source is edited, or is read in another way."""
    if source is None or source.clip is None:
        return []
    return [source.caption, source.clip.file.fingerprint, repr(source.clip.window)]


def _as_card(preview: Preview) -> Card:
    return vars(preview) | {"film": None, "video_uri": preview.video_uri}


def _decode(
    storage: Storage,
    request: StoredRequest,
    model: Model,
    sources: Mapping[ChosenRow, InputSample | None],
    max_frames: int,
) -> Iterator[tuple[ChosenRow, Preview]]:
    settings = ScreeningSettings.stored(request.settings)
    with imports_without_gc():
        from fastvideo_core.models.checked_vae import load_vae
        from fastvideo_core.models.devices import default_device
        from fastvideo_core.preprocess.worker.clips import ClipReader
        from fastvideo_core.preprocess.worker.previews import Previewer

        vae = load_vae(model, "auto", default_device(), settings.cache)  # which imports diffusers
        audio_codec = model.family.audio_codec(model, default_device()) if model.geometry.audio else None

    with closing(ClipReader(settings.cache, settings.decode_timeout, ahead=0)) as clips:
        previewer = Previewer(vae, model.geometry, clips, request.recipe, audio_codec)
        for row, source in sources.items():
            input_key = Index.read(storage, row.shard.index).rows[row.position].input_key
            yield row, previewer.preview(row.whole(storage), source, input_key, max_frames)


def _source_samples(settings: ScreeningSettings, model: Model, file_names: set[str]) -> dict[str, InputSample]:
    """Return, by id, the samples that these input files give now. No other file is opened."""
    if not file_names:
        return {}
    try:
        settings = settings.model_copy(update={"keep_columns": ()})
        entries = [entry for entry in read_entries(settings, settings.cache) if entry.file_name in file_names]
        file_info = FileInfoCache(settings.cache, decode_timeout=settings.decode_timeout, retries=0)
        framing = Framing(settings, model.geometry, settings.seed)
        return {sample.id: sample for sample in screen(entries, settings, framing, file_info).samples}
    except (FvflowError, OSError):  # no error: each preview then notes that its source is missing
        return {}

"""The clips that an export was trained on, found again in its dataset's input."""

import logging
from contextlib import suppress
from dataclasses import dataclass

from fastvideo_core.dataset import paths
from fastvideo_core.dataset.manifest import Manifest, read_manifest, read_version
from fastvideo_core.dataset.metadata_files import DamagedMetadataError, Index, IndexRow, read_input_metadata
from fastvideo_core.errors import RequestError
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import map_small_requests
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.samples.file_info import FileInfoCache
from fastvideo_core.inputs.samples.sample import Sample
from fastvideo_core.inputs.samples.screening import screen
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.media.decoder import DEFAULT_TIMEOUT
from fastvideo_core.models.exports import ExportMetadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceDataset:
    """The dataset that gives a validation its sizes and its default cases."""

    root: str
    manifest: Manifest  # the newest
    settings: ScreeningSettings
    metadata: ExportMetadata  # of the export, if that was trained on it

    @classmethod
    def find(cls, data_path: str | None, metadata: ExportMetadata, trigger_word: str | None) -> "SourceDataset | None":
        """`metadata` and `trigger_word` are the sampled model's. Captions get that word, not the dataset's."""
        if (location := data_path or metadata.data_path) is None:
            return None
        manifest = read_manifest(Storage(root := paths.root_of(location)))
        if manifest.request is None:
            if data_path:
                raise RequestError(
                    f"{location} is not an fvflow dataset. Give --height, --width and --num-frames instead."
                )
            log.warning("The model was trained on %s, which is no fvflow dataset now, so its sizes do not apply.", root)
            return None
        is_own = metadata.data_path is not None and paths.root_of(metadata.data_path) == root
        settings = ScreeningSettings.stored(manifest.request.settings)
        trained = read_version(Storage(root), metadata.data_version) if is_own and metadata.data_version else None
        if trained and trained.request:  # a run on several datasets may have had a word for each
            trigger_word = trained.request.settings.get("trigger_word")
        if is_own or trigger_word:
            settings = settings.model_copy(update={"trigger_word": trigger_word})
        return cls(root, manifest, settings, metadata if is_own else ExportMetadata())

    def rows(self, manifest: Manifest | None = None) -> list[IndexRow]:
        shards = [shard for shard in (manifest or self.manifest).files.values() if not shard.is_validation]
        storage = Storage(self.root)
        return [
            row
            for index in map_small_requests(lambda each: Index.read(storage, each.index), shards)
            for row in index.rows
        ]

    def samples(self, framing: Framing, cache: Cache) -> list[Sample]:
        known, _ = read_input_metadata(Storage(self.root), self.manifest)  # among them, what only decoding could reject
        facts = FileInfoCache(cache, known, decode_timeout=DEFAULT_TIMEOUT, retries=2)
        return list(screen(read_entries(self.settings, cache, known), self.settings, framing, facts).samples)

    def trained_samples(self, framing: Framing, cache: Cache) -> tuple[list[Sample], str]:
        """Return the input's samples that are rows of the version that was trained on, and what to call them."""
        rows, what = None, "a row of the dataset"
        if (number := self.metadata.data_version) and (version := read_version(Storage(self.root), number)):
            with suppress(DamagedMetadataError):  # `gc` has removed that version's
                rows, what = self.rows(version), "a row that was trained on"
        with suppress(DamagedMetadataError):
            rows = rows or self.rows()
        held_out = set(self.metadata.held_out)
        samples = self.samples(framing, cache)
        if rows is None:
            return [each for each in samples if each.id not in held_out], "a clip of the dataset's input"
        # By content first, since clips may have been renamed or renumbered since.
        trained = [row for row in rows if row.id not in held_out]
        contents = {row.input_key for row in trained}
        unseen = {(row.id, row.input_key) for row in rows if row.id in held_out}  # windows of a clip share a key
        if same := [each for each in samples if each.input_key in contents and (each.id, each.input_key) not in unseen]:
            return same, what
        ids = {row.id for row in trained}
        return [each for each in samples if each.id in ids], f"{what}, whose clip or caption has changed since"

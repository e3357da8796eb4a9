"""The dataset that a model was trained on, which gives a validation its sizes and its default cases."""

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
from fastvideo_core.inputs.samples.sample import InputSample
from fastvideo_core.inputs.samples.screening import screen
from fastvideo_core.inputs.samples.settings import ScreeningSettings
from fastvideo_core.inputs.samples.windows import Framing
from fastvideo_core.models.exports import ExportMetadata

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceDataset:
    """The dataset that gives a validation its sizes and its default cases."""

    root: str
    manifest: Manifest  # of the dataset's newest version
    settings: ScreeningSettings
    trained_version: Manifest | None  # the version that the sampled model was trained on, if any
    held_out: frozenset[str]  # the ids of this dataset's rows that its training held out

    @classmethod
    def find(cls, data_path: str | None, metadata: ExportMetadata, trigger_word: str | None) -> "SourceDataset | None":
        """Open `data_path`, or else the model's training dataset. Captions get the model's `trigger_word`."""
        location = data_path or metadata.data_path
        if location is None:
            return None
        root = paths.root_of(location)
        manifest = read_manifest(Storage(root))
        if manifest.request is None:
            if data_path:
                raise RequestError(
                    f"{location} is not an fvflow dataset. Give --height, --width and --num-frames instead."
                )
            log.warning("The model was trained on %s, which is no fvflow dataset now, so its sizes do not apply.", root)
            return None
        was_trained_on = metadata.data_path is not None and paths.root_of(metadata.data_path) == root
        settings = ScreeningSettings.stored(manifest.request.settings)
        number = metadata.data_version if was_trained_on else None
        version = read_version(Storage(root), number) if number else None
        if version and version.request:  # a run on several datasets may have had a trigger word for each
            trigger_word = version.request.settings.get("trigger_word")
        if was_trained_on or trigger_word:
            settings = settings.model_copy(update={"trigger_word": trigger_word})
        return cls(root, manifest, settings, version, frozenset(metadata.held_out if was_trained_on else ()))

    def rows(self, manifest: Manifest | None = None) -> list[IndexRow]:
        shards = [shard for shard in (manifest or self.manifest).files.values() if not shard.is_validation]
        storage = Storage(self.root)
        indexes = map_small_requests(lambda shard: Index.read(storage, shard.index), shards)
        return [row for index in indexes for row in index.rows]

    def samples(self, framing: Framing, cache: Cache) -> list[InputSample]:
        stored, _ = read_input_metadata(Storage(self.root), self.manifest)  # also lists the files that failed to decode
        file_info = FileInfoCache(cache, stored)
        return list(screen(read_entries(self.settings, cache, stored), self.settings, framing, file_info).samples)

    def trained_samples(self, framing: Framing, cache: Cache) -> tuple[list[InputSample], str]:
        """Return the input's samples that the model was trained on, and a description of them for `Case.origin`."""
        rows = None
        origin = "a row of the dataset"
        if self.trained_version:
            with suppress(DamagedMetadataError):  # `gc` has removed that version's indexes
                rows = self.rows(self.trained_version)
                origin = "a row that was trained on"
        with suppress(DamagedMetadataError):
            rows = rows or self.rows()
        samples = [sample for sample in self.samples(framing, cache) if not sample.is_reg]
        if rows is None:
            return [sample for sample in samples if sample.id not in self.held_out], "a clip of the dataset's input"
        # Match by content first, since clips may have been renamed or renumbered.
        trained = [row for row in rows if row.id not in self.held_out]
        contents = {row.input_key for row in trained}
        unseen = {(row.id, row.input_key) for row in rows if row.id in self.held_out}  # a clip's windows share a key
        matches = [sample for sample in samples if sample.input_key in contents]
        matches = [sample for sample in matches if (sample.id, sample.input_key) not in unseen]
        if matches:
            return matches, origin
        ids = {row.id for row in trained}
        return [sample for sample in samples if sample.id in ids], f"{origin}, whose clip or caption has changed since"

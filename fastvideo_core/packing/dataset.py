"""Defines `PackedDataset`, which yields clips, stills and text of any size in full packs, and can be resumed exactly.
Its samples come from our parquet datasets, or from any sequence of samples.
"""

import bisect
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from fastvideo_core.config.settings import suggest_name
from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.keys import seed_of
from fastvideo_core.packing.arrangement import Arrangement, Arranger
from fastvideo_core.packing.elements import open_tokenizer, resolve_special_tokens
from fastvideo_core.packing.pack import Pack, build_pack
from fastvideo_core.packing.packer import BalancedSteps, Mixer, Packer, SampleRef, WeightedSource
from fastvideo_core.packing.segments import Lazy, Sample, Segment, Text, VaeVideo, VitVideo
from fastvideo_core.packing.settings import GroupDatasetSettings, Kind, PackingSettings, TokenCount

log = logging.getLogger(__name__)

# Data and tokenizers may move between runs, and `oversized: skip` is how a run gets past a sample that stopped it.
_MAY_CHANGE_ON_RESUME: Any = {
    "tokenizer": True,
    "oversized": True,
    "groups": {"__all__": {"datasets": {"__all__": {"path"}}}},
}


@runtime_checkable
class SampleSource(Protocol):
    """Samples by position. A position must always give a sample of the same length, since a resumed run rereads it."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Sample: ...


class ParquetSource:
    """A parquet dataset's rows as samples. Only captions and shapes are read here; tensors load when a pack is built.

    A generation sample is the caption followed by the latent as a target. An understanding sample is the CLIP features
    (or else the latent) followed by the caption with a loss.
    """

    def __init__(self, settings: GroupDatasetSettings, kind: Kind, tokenizer: Any | None) -> None:
        assert settings.path is not None
        if tokenizer is None:
            raise RequestError(f"The captions of {settings.path} need a tokenizer. Name one under `tokenizer`.")
        self._settings = settings
        self._kind = kind
        self._tokenizer = tokenizer
        self._rows = rows = open_dataset(settings.path)
        if kind == "generation" and "vae_latent" not in rows.schema.names:
            raise RequestError(
                f"{settings.path} has {rows.schema.name} rows, without a vae_latent to generate. "
                "Put it in a group of kind understanding, or preprocess it as t2v."
            )
        self._ids = rows.ids()
        self._captions = rows.column("caption")
        has_features = kind == "understanding" and len(rows) and rows[0].get("clip_feature") is not None
        tensors = ("vae_latent", "clip_feature") if has_features else ("vae_latent",)
        self._shapes = {name: rows.column(f"{name}_shape") for name in tensors if name in rows.schema.names}
        has_latents = "vae_latent" in self._shapes
        self.latents_normalized = bool(rows.recipe.get("latents_normalized")) if has_latents else None

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, position: int, /) -> Sample:
        caption = self._tokenizer.encode(self._captions[position] or "", add_special_tokens=False)
        latent = self._lazy_tensor("vae_latent", position)
        segments: list[Segment]
        if self._kind == "generation":
            if latent is None:
                raise RequestError(f"Row {self._ids[position]} has no vae_latent to generate. Remove it.")
            clean = self._settings.frame_condition_idx if latent.shape[1] > 1 else ()
            target = VaeVideo(latent=latent, role="target", frame_condition_idx=clean)
            segments = [Text(caption, droppable=True), target]
        elif features := self._lazy_tensor("clip_feature", position):
            segments = [VitVideo(features=features), Text(caption, loss=True)]
        else:
            segments = [VaeVideo(latent=latent)] if latent else []
            segments.append(Text(caption, loss=True))
        return Sample(self._ids[position], segments, self._settings.task)

    def _lazy_tensor(self, name: str, position: int) -> Lazy | None:
        shape = self._shapes[name][position] if name in self._shapes else None
        return Lazy(shape, lambda: self._rows[position][name]) if shape else None


class SampleGroup:
    """A group's sources, concatenated into one sequence of samples. Each source has a label for error messages."""

    def __init__(self, name: str, kind: Kind, sources: Sequence[tuple[str, SampleSource]]) -> None:
        self.name = name
        self.kind = kind
        self.sources = sources
        for label, source in sources:
            if not len(source):
                raise RequestError(f"{label} has no samples. Give it some, or take it out of the group '{name}'.")
        self._starts = [0, *itertools.accumulate(len(source) for _, source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Sample:
        _, source, offset = self.locate(position)
        sample = source[offset]
        if not isinstance(sample, Sample):
            raise RequestError(f"It is of type {type(sample).__name__}. A source must give a fastvideo_core.Sample.")
        return sample

    def locate(self, position: int) -> tuple[str, SampleSource, int]:
        index = bisect.bisect_right(self._starts, position) - 1
        return *self.sources[index], position - self._starts[index]


def open_groups(
    settings: PackingSettings, sources: Mapping[str, SampleSource], tokenizer: Any | None
) -> list[SampleGroup]:
    """Open every group's datasets, and check that all `sources` are used and all latents are normalised alike."""

    def open_source(dataset: GroupDatasetSettings, kind: Kind) -> tuple[str, SampleSource]:
        name = dataset.source
        if name is None:
            return str(dataset.path), ParquetSource(dataset, kind, tokenizer)
        if name not in sources:
            raise RequestError(f"There is no source '{name}'.{suggest_name(name, sources)} Pass it in `sources`.")
        if not isinstance(sources[name], SampleSource):
            raise RequestError(f"The source '{name}' cannot be shuffled or resumed. Give it __len__ and __getitem__.")
        return f"'{name}'", sources[name]

    groups = [
        SampleGroup(name, group.kind, [open_source(dataset, group.kind) for dataset in group.datasets])
        for name, group in settings.groups.items()
    ]
    used_names = {dataset.source for group in settings.groups.values() for dataset in group.datasets}
    if unused := sorted(sources.keys() - used_names):
        raise RequestError(f"No group has the source '{unused[0]}'. Add `source: {unused[0]}` to one, or leave it out.")
    labels = {
        source.latents_normalized: label
        for group in groups
        for label, source in group.sources
        if isinstance(source, ParquetSource)
    }
    if True in labels and False in labels:
        raise RequestError(
            f"The latents of {labels[True]} are normalised, and those of {labels[False]} are not. "
            "Preprocess both with the same --normalize-latents."
        )
    return groups


class PackReader(Iterator[Pack]):
    """One loader worker's packs. Its state holds no tensors: every draw follows from the seed and a reference."""

    def __init__(
        self, settings: PackingSettings, groups: Sequence[SampleGroup], arranger: Arranger, *, rank: int, ranks: int
    ) -> None:
        info = get_worker_info()
        worker = info.id if info else 0
        workers = info.num_workers if info else 1
        self._settings = settings
        self._groups = groups
        self._arranger = arranger
        weighted = [
            WeightedSource(f"the group '{group.name}'", len(group), settings.groups[group.name].weight)
            for group in groups
        ]
        mixer = Mixer(weighted, settings.seed, settings.epochs, reader=worker * ranks + rank, readers=workers * ranks)
        self._packer = Packer(mixer, settings, self._measure, self._refuse, _required_groups(settings))
        # A training step takes one pack from the same-numbered worker on every rank, so the seed omits the rank.
        order_seed = seed_of(settings.seed, str(worker), "balance")
        pool_steps = settings.balance_packs if ranks > 1 else 1
        self._steps = BalancedSteps(self._packer, per_step=1, seed=order_seed, pool_steps=pool_steps)
        self._identity = {  # what must be unchanged for a saved state to be loaded
            "reader": f"worker {worker} of {workers} on rank {rank} of {ranks}",
            "group sizes": ", ".join(f"{group.name} {len(group)}" for group in groups),
            **{name: json.dumps(value) for name, value in settings.model_dump(exclude=_MAY_CHANGE_ON_RESUME).items()},
        }
        self._arrangements: dict[SampleRef, Arrangement] = {}
        self._skipped: list[str] = []
        self._warned: set[tuple[int, int]] = set()

    def __next__(self) -> Pack:
        (plan,) = next(self._steps)
        # After a resume, the planned samples must be arranged again.
        arrangements = [
            self._arrangements.pop(sample) if sample in self._arrangements else self._arrange(sample)
            for sample in plan.references
        ]
        for reference, arrangement, planned in zip(plan.references, arrangements, plan.lengths, strict=True):
            if arrangement.size.tokens != planned:
                raise RequestError(
                    f"{self._describe(reference)} has {arrangement.size.tokens} tokens, and had {planned} when the "
                    "state was saved. Resume with the same data, or start without the state."
                )
        skipped = tuple(self._skipped)
        self._skipped = []
        return build_pack(arrangements, self._settings, skipped)

    def state_dict(self) -> dict[str, Any]:
        order = {"packer": self._packer.state_dict(), "steps": self._steps.state_dict()}
        return {"format_version": FORMAT_VERSION, "identity": self._identity, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format_version(state, "The saved state")
        for name, current in self._identity.items():
            saved = state["identity"][name]
            if saved != current:
                raise RequestError(
                    f"The saved state differs in its {name}: {saved} then, and {current} now. Give each rank its own "
                    "state, with the same config, data, ranks and workers; or start without the state."
                )
        self._arrangements.clear()
        self._packer.load_state_dict(state["packer"])
        self._steps.load_state_dict(state["steps"])

    def _measure(self, reference: SampleRef) -> TokenCount:
        arrangement = self._arrangements[reference] = self._arrange(reference)
        # Have the packer refuse a sample that fits only after dropout, since it would never be seen with conditions.
        if self._settings.why_it_cannot_fit(arrangement.undropped_size):
            return arrangement.undropped_size
        return arrangement.size

    def _arrange(self, reference: SampleRef) -> Arrangement:
        group = self._groups[reference.source]
        seed = seed_of(self._settings.seed, f"{group.name} {reference.position}", f"packing {reference.epoch}")
        try:
            return self._arranger.arrange(group[reference.position], group.kind, seed)
        except RequestError as error:
            raise RequestError(f"{self._describe(reference)}: {error}") from None
        except StopIteration as error:  # the caller would mistake it for the end of the packs
            raise RuntimeError(f"{self._describe(reference)} raised StopIteration") from error

    def _refuse(self, reference: SampleRef, reason: str) -> None:
        """Raise for a sample that fits no pack or, under `oversized: skip`, record it and warn once."""
        id = self._arrangements.pop(reference).id
        message = f"{self._describe(reference)} (id {id}) {reason}."
        if self._settings.oversized == "error":
            raise RequestError(f"{message} To leave such samples out, set `oversized: skip`.")
        self._skipped.append(id)
        sample = (reference.source, reference.position)  # the same in every epoch
        if sample not in self._warned:
            self._warned.add(sample)
            log.warning("%s It is left out.", message)

    def _describe(self, reference: SampleRef) -> str:
        label, _, offset = self._groups[reference.source].locate(reference.position)
        return f"Sample {offset} of {label}"


def _required_groups(settings: PackingSettings) -> list[set[int]]:
    """Return sets of group indexes. Every pack must have a sample from at least one group of each set."""
    groups = list(settings.groups.values())
    kinds = ("understanding", "generation") if settings.require_both_kinds else ()
    mandatory = [{index} for index, group in enumerate(groups) if group.mandatory]
    return mandatory + [{index for index, group in enumerate(groups) if group.kind == kind} for kind in kinds]


class PackedDataset(IterableDataset[Pack]):
    """Packs, for torchdata's `StatefulDataLoader` with `batch_size=None`, which saves and restores them exactly.

    `config` is a YAML file or its values. `sources` has the sequences of samples that it names under `source`.
    `rank` and `world_size` are those of data parallelism, and by default the process's own.
    """

    def __init__(
        self,
        config: str | Path | Mapping[str, Any],
        sources: Mapping[str, SampleSource] | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(config, Mapping):
            self.settings = PackingSettings.parse(config)
        else:
            self.settings = PackingSettings.from_file(Path(config).expanduser())
        self._rank, self._ranks = _rank_and_world_size(rank, world_size)
        self.tokenizer = open_tokenizer(self.settings.tokenizer) if self.settings.tokenizer else None
        self.markers = resolve_special_tokens(self.settings.tokens, self.tokenizer)
        self._groups = open_groups(self.settings, sources or {}, self.tokenizer)

    def __iter__(self) -> PackReader:
        """Iterate from the start. The iterator has `state_dict` and `load_state_dict`."""
        arranger = Arranger(self.markers, self.settings.geometry, self.settings.dropout)
        return PackReader(self.settings, self._groups, arranger, rank=self._rank, ranks=self._ranks)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        # Under torchrun, a dataset that is made before the process group must not give every rank the same packs.
        rank = int(os.environ.get("RANK", 0))
        world_size = int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise RequestError(f"rank is {rank} and world_size is {world_size}. Give both, with 0 <= rank < world_size.")
    return rank, world_size

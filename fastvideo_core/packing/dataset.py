"""Clips, stills and text of any size, in full packs."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from fastvideo_core.errors import RequestError
from fastvideo_core.format_version import FORMAT_VERSION, check_format_version
from fastvideo_core.keys import seed_of
from fastvideo_core.packing.arrangement import Arrangement, Arranger
from fastvideo_core.packing.elements import markers_of, open_tokenizer
from fastvideo_core.packing.mixer import Mixer, Reference, Stream
from fastvideo_core.packing.pack import Pack, build_pack
from fastvideo_core.packing.packer import Packer, Steps
from fastvideo_core.packing.settings import PackingSettings, Size
from fastvideo_core.packing.sources import Group, SampleSource, open_groups

log = logging.getLogger(__name__)

# Data and tokenizers may move between runs, and `oversized: skip` is how a run gets past a sample that stopped it.
_FREE_TO_CHANGE: Any = {
    "tokenizer": True,
    "oversized": True,
    "groups": {"__all__": {"datasets": {"__all__": {"path"}}}},
}


class PackReader(Iterator[Pack]):
    """One loader worker's packs. Its state holds no tensors: every draw follows from the seed and a reference."""

    def __init__(
        self,
        settings: PackingSettings,
        groups: Sequence[Group],
        arranger: Arranger,
        *,
        rank: int,
        ranks: int,
        worker: int,
        workers: int,
    ) -> None:
        self._settings, self._groups, self._arranger = settings, groups, arranger
        streams = [Stream(f"the group '{each.name}'", len(each), settings.groups[each.name].weight) for each in groups]
        reader, readers = worker * ranks + rank, workers * ranks
        mixer = Mixer(streams, settings.seed, epochs=settings.epochs, reader=reader, readers=readers)
        self._packer = Packer(mixer, settings, self._measure, self._refuse, _required(settings))
        # A step takes its packs from the same worker of every rank, so those share the seed of their order.
        order = seed_of(settings.seed, str(worker), "balance")
        self._steps = Steps(self._packer, 1, order, settings.balance_packs if ranks > 1 else 1)
        self._identity = {
            "reader": f"worker {worker} of {workers} on rank {rank} of {ranks}",
            "group sizes": ", ".join(f"{group.name} {len(group)}" for group in groups),
            **{name: json.dumps(value) for name, value in settings.model_dump(exclude=_FREE_TO_CHANGE).items()},
        }
        self._arrangements: dict[Reference, Arrangement] = {}
        self._skipped: list[str] = []
        self._warned: set[tuple[int, int]] = set()

    def __next__(self) -> Pack:
        (plan,) = next(self._steps)
        arrangements = [self._take(reference) for reference in plan.references]
        for reference, each, planned in zip(plan.references, arrangements, plan.lengths, strict=True):
            if each.size.tokens != planned:
                raise RequestError(
                    f"{self._describe(reference)} has {each.size.tokens} tokens, and had {planned} when the state "
                    "was saved. Resume with the same data, or start without the state."
                )
        skipped, self._skipped = tuple(self._skipped), []
        return replace(build_pack(arrangements, self._settings.geometry, self._settings.max_tokens), skipped=skipped)

    def state_dict(self) -> dict[str, Any]:
        order = {"packer": self._packer.state_dict(), "steps": self._steps.state_dict()}
        return {"format_version": FORMAT_VERSION, "identity": self._identity, **order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format_version(state, "The saved state")
        for name, own in self._identity.items():
            if (saved := state["identity"][name]) != own:
                raise RequestError(
                    f"The saved state differs in its {name}: {saved} then, and {own} now. Give each rank its own "
                    "state, with the same config, data, ranks and workers; or start without the state."
                )
        self._arrangements.clear()
        self._packer.load_state_dict(state["packer"])
        self._steps.load_state_dict(state["steps"])

    def _take(self, reference: Reference) -> Arrangement:
        """Hand over a sample's arrangement. After a resume, those that were planned ahead must be made again."""
        return self._arrangements.pop(reference) if reference in self._arrangements else self._arrange(reference)

    def _measure(self, reference: Reference) -> Size:
        arrangement = self._arrangements[reference] = self._arrange(reference)
        # A sample that fits only once dropout has shortened it would never be seen with its conditions.
        return (
            arrangement.undropped_size
            if self._settings.why_it_cannot_fit(arrangement.undropped_size)
            else arrangement.size
        )

    def _arrange(self, reference: Reference) -> Arrangement:
        group = self._groups[reference.source]
        seed = seed_of(self._settings.seed, f"{group.name} {reference.position}", f"packing {reference.epoch}")
        try:
            return self._arranger.arrange(group[reference.position], group.kind, seed)
        except RequestError as error:
            raise RequestError(f"{self._describe(reference)}: {error}") from None
        except StopIteration as error:
            raise RuntimeError(f"{self._describe(reference)} raised StopIteration") from error  # not the packs' end

    def _refuse(self, reference: Reference, reason: str) -> None:
        id = self._arrangements.pop(reference).id
        message = f"{self._describe(reference)} (id {id}) {reason}."
        if self._settings.oversized == "error":
            raise RequestError(f"{message} To leave such samples out, set `oversized: skip`.")
        self._skipped.append(id)
        if reference[:2] not in self._warned:
            self._warned.add(reference[:2])
            log.warning("%s It is left out.", message)

    def _describe(self, reference: Reference) -> str:
        return self._groups[reference.source].describe(reference.position)


def _required(settings: PackingSettings) -> list[set[int]]:
    """The sets of groups of which every pack has a sample."""
    groups = list(settings.groups.values())
    kinds = ("understanding", "generation") if settings.require_both_kinds else ()
    return [
        *({at} for at, group in enumerate(groups) if group.mandatory),
        *({at for at, group in enumerate(groups) if group.kind == kind} for kind in kinds),
    ]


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
            self.settings = settings = PackingSettings.parse(config)
        else:
            self.settings = settings = PackingSettings.from_file(Path(config).expanduser())
        self._rank, self._ranks = _place(rank, world_size)
        self.tokenizer = open_tokenizer(settings.tokenizer) if settings.tokenizer else None
        self.markers = markers_of(settings.tokens, self.tokenizer)
        self._groups = open_groups(settings, sources or {}, self.tokenizer)

    def __iter__(self) -> PackReader:
        """Iterate from the start. The iterator has `state_dict` and `load_state_dict`."""
        settings, info = self.settings, get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        arranger = Arranger(self.markers, settings.geometry, settings.dropout)
        return PackReader(
            settings, self._groups, arranger, rank=self._rank, ranks=self._ranks, worker=worker, workers=workers
        )


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        # Under torchrun, a dataset that is made before the process group must not give every rank the same packs.
        rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise RequestError(f"rank is {rank} and world_size is {world_size}. Give both, with 0 <= rank < world_size.")
    return rank, world_size

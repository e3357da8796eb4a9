"""Where a group's samples come from: our parquet datasets, or any sequence of samples."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from fastvideo_core.config.settings import nearest_name
from fastvideo_core.dataset.reader import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.packing.segments import Lazy, Sample, Segment, Text, VaeVideo, VitVideo
from fastvideo_core.packing.settings import GroupDatasetSettings, Kind, PackingSettings


@runtime_checkable
class SampleSource(Protocol):
    """Samples by position. A position must always give the same length, as a resumed run reads some again."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Sample: ...


class RowSource:
    """A parquet dataset's rows as samples, from its small columns. A tensor is read when its pack is built.

    For generation: the caption, then the latent as a target. For understanding: the CLIP features, or else the latent,
    then the caption with a loss.
    """

    def __init__(self, settings: GroupDatasetSettings, kind: Kind, tokenizer: Any | None) -> None:
        assert settings.path is not None
        if tokenizer is None:
            raise RequestError(f"The captions of {settings.path} need a tokenizer. Name one under `tokenizer`.")
        self._settings, self._kind, self._tokenizer = settings, kind, tokenizer
        self._rows = rows = open_dataset(settings.path)
        if kind == "generation" and "vae_latent" not in rows.schema.names:
            raise RequestError(
                f"{settings.path} has {rows.schema.name} rows, without a vae_latent to generate. "
                "Put it in a group of kind understanding, or preprocess it as t2v."
            )
        self._ids, self._captions = rows.ids(), rows.column("caption")
        has_features = kind == "understanding" and len(rows) and rows[0].get("clip_feature") is not None
        tensors = ("vae_latent", "clip_feature") if has_features else ("vae_latent",)
        self._shapes = {name: rows.column(f"{name}_shape") for name in tensors if name in rows.schema.names}
        has_latents = "vae_latent" in self._shapes
        self.latents_normalized = bool(rows.recipe.get("latents_normalized")) if has_latents else None

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, position: int, /) -> Sample:
        caption = self._tokenizer.encode(self._captions[position] or "", add_special_tokens=False)
        latent = self._lazy("vae_latent", position)
        segments: list[Segment]
        if self._kind == "generation":
            if latent is None:
                raise RequestError(f"Row {self._ids[position]} has no vae_latent to generate. Remove it.")
            clean = self._settings.frame_condition_idx if latent.shape[1] > 1 else ()
            target = VaeVideo(latent=latent, role="target", frame_condition_idx=clean)
            segments = [Text(caption, droppable=True), target]
        elif features := self._lazy("clip_feature", position):
            segments = [VitVideo(features=features), Text(caption, loss=True)]
        else:
            segments = [*([VaeVideo(latent=latent)] if latent else []), Text(caption, loss=True)]
        return Sample(self._ids[position], segments, self._settings.task)

    def _lazy(self, name: str, position: int) -> Lazy | None:
        shape = self._shapes[name][position] if name in self._shapes else None
        return Lazy(shape, lambda: self._rows[position][name]) if shape else None


class Group:
    """A group's sources end to end, each once."""

    def __init__(self, name: str, kind: Kind, sources: Sequence[tuple[str, SampleSource]]) -> None:
        self.name, self.kind, self.sources = name, kind, sources
        for label, source in sources:
            if not len(source):
                raise RequestError(f"{label} has no samples. Give it some, or take it out of the group '{name}'.")
        self._starts = [0, *itertools.accumulate(len(source) for _, source in sources)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Sample:
        _, source, within = self._locate(position)
        if not isinstance(sample := source[within], Sample):
            raise RequestError(f"It is of type {type(sample).__name__}. A source must give a fastvideo_core.Sample.")
        return sample

    def describe(self, position: int) -> str:
        label, _, within = self._locate(position)
        return f"Sample {within} of {label}"

    def _locate(self, position: int) -> tuple[str, SampleSource, int]:
        at = bisect.bisect_right(self._starts, position) - 1
        return *self.sources[at], position - self._starts[at]


def open_groups(settings: PackingSettings, given: Mapping[str, SampleSource], tokenizer: Any | None) -> list[Group]:
    def opened(dataset: GroupDatasetSettings, kind: Kind) -> tuple[str, SampleSource]:
        if (name := dataset.source) is None:
            return str(dataset.path), RowSource(dataset, kind, tokenizer)
        if name not in given:
            raise RequestError(f"There is no source '{name}'.{nearest_name(name, given)} Pass it in `sources`.")
        if not isinstance(given[name], SampleSource):
            raise RequestError(f"The source '{name}' cannot be shuffled or resumed. Give it __len__ and __getitem__.")
        return f"'{name}'", given[name]

    groups = [
        Group(name, group.kind, [opened(dataset, group.kind) for dataset in group.datasets])
        for name, group in settings.groups.items()
    ]
    named = {dataset.source for group in settings.groups.values() for dataset in group.datasets}
    if unused := sorted(given.keys() - named):
        raise RequestError(f"No group has the source '{unused[0]}'. Add `source: {unused[0]}` to one, or leave it out.")
    stored = {
        source.latents_normalized: label
        for group in groups
        for label, source in group.sources
        if isinstance(source, RowSource)
    }
    if True in stored and False in stored:
        raise RequestError(
            f"The latents of {stored[True]} are normalised, and those of {stored[False]} are not. "
            "Preprocess both with the same --normalize-latents."
        )
    return groups

"""Turns requests for full videos into requests for drafts, for `generate --draft` and `compare --draft`.

Each kind of video is measured once for a set of weights. The store keeps the measurement, so that a command always
finds its own drafts again. The machine's cache keeps it too, for other output folders.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from fastvideo_core.executor import Pool
from fastvideo_core.keys import key_of
from fastvideo_core.models.model import Model
from fastvideo_core.sampling.cases import Case
from fastvideo_core.sampling.draft import DRAFT_VERSION, DraftMeasurement, candidate_steps
from fastvideo_core.sampling.video_settings import SamplingSettings
from fastvideo_core.sampling.video_store import VideoRequest, VideoStore

if TYPE_CHECKING:
    from fastvideo_core.sampling.video_worker import VideoWorker

log = logging.getLogger(__name__)


@dataclass
class _Kind:
    """The videos that share a measurement."""

    key: str  # of the measurement, in the store and in the cache
    probes: list[VideoRequest]  # the full videos that it is made on
    measurement: DraftMeasurement | None


@dataclass(frozen=True)
class Drafts:
    """The measurements that one command needs. Without any kinds, it leaves every request as it is."""

    store: VideoStore
    kinds: dict[str, _Kind]  # by `key_of_kind`

    @classmethod
    def of(cls, store: VideoStore, requests: Sequence[VideoRequest]) -> Self:
        """Look up each kind's measurement. It is made on the kind's first and last request, of one model or two."""
        by_kind = defaultdict[str, list[VideoRequest]](list)
        for request in requests:
            by_kind[_kind_of(request)].append(request)
        kinds = {}
        for kind, (first, *others) in by_kind.items():
            probes = [first, *others[-1:]]
            key = "draft-" + key_of(kind, sorted({probe.model.weights_key() for probe in probes}))
            kinds[kind] = _Kind(key, probes, _recall(store, key, first))
        return cls(store, kinds)

    @property
    def unmeasured_probes(self) -> list[VideoRequest]:
        return [probe for kind in self.kinds.values() if not kind.measurement for probe in kind.probes]

    @property
    def measurements(self) -> list[DraftMeasurement]:
        return [kind.measurement for kind in self.kinds.values() if kind.measurement]

    def applied_to(self, request: VideoRequest) -> VideoRequest:
        """Return the request for the video's draft. Until its kind is measured, the cheapest draft is assumed."""
        if not self.kinds:
            return request
        measurement = self.kinds[_kind_of(request)].measurement
        draft_steps = measurement.draft_steps if measurement else candidate_steps(request.case.steps)[0]
        return request.as_draft(draft_steps) if draft_steps else request

    def measure(self, pool: Pool["VideoWorker"], command: str) -> set[str]:
        """Make the missing measurements, and put all of them in the store. Return the keys of the videos sampled."""

        def measure_kind(worker: "VideoWorker", kind: _Kind) -> None:
            measurement = worker.measure_drafts(kind.probes)
            kind.measurement = measurement
            self._write(kind.key, measurement)
            kind.probes[0].settings.cache.remember({kind.key: measurement.model_dump()})

        for kind in self.kinds.values():
            if kind.measurement and not _read(self.store, kind.key):
                self._write(kind.key, kind.measurement)
        unmeasured = [kind for kind in self.kinds.values() if not kind.measurement]
        if not unmeasured:
            return set()
        log.warning("Drafts are first measured against full videos. That is done once for these weights.")
        stored_before = self.store.keys_with_latents()
        pool.map(measure_kind, unmeasured, label="measure drafts", name=lambda kind: f"{command} {kind.key[:14]}")
        return self.store.keys_with_latents() - stored_before

    def _write(self, key: str, measurement: DraftMeasurement) -> None:
        self.store.storage.write(f"{key}.json", measurement.model_dump_json().encode())


def key_of_kind(settings: SamplingSettings, model: Model, case: Case) -> str:
    """Hash what a draft's error depends on, besides the weights. Videos of one kind share a measurement.

    Prompts, seeds and aspect ratios are left out, and sizes are rounded, or nearly every video would need its own.
    """
    settings = settings.with_options(case.options)
    tokens = model.geometry.tokens(case.latent_shape(model.geometry))
    factors: dict[str, Any] = {
        "stepping": vars(case.stepping(settings, model)),
        "guidance": vars(settings.guidance_for(model)),
        "size": round(math.log2(tokens)),
        "has_pictures": case.has_pictures,
        "precision": settings.transformer_precision,
    }
    if model.uses_audio:
        factors["uses_audio"] = True
    if case.has_control:
        factors["has_control"] = True
    return key_of(DRAFT_VERSION, model.family.sampling_version, factors)


def _kind_of(request: VideoRequest) -> str:
    return key_of_kind(request.settings, request.model, request.case)


def _recall(store: VideoStore, key: str, probe: VideoRequest) -> DraftMeasurement | None:
    steps = probe.case.steps
    if not candidate_steps(steps):
        return DraftMeasurement(steps=steps, draft_steps=None, psnr=None, videos=0)
    if stored := _read(store, key):
        return stored
    cached = probe.settings.cache.get(key)
    return DraftMeasurement.model_validate(cached) if cached else None


def _read(store: VideoStore, key: str) -> DraftMeasurement | None:
    """Read a measurement from the store. A damaged one counts as absent."""
    with suppress(FileNotFoundError, ValidationError):
        return DraftMeasurement.model_validate_json(store.storage.read(f"{key}.json"))
    return None

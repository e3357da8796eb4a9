"""A training run on one rank, from its checks to its export."""

import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch

from fastvideo_core.errors import WorkError
from fastvideo_core.models.model import open_model
from fastvideo_core.records.version import FORMAT_VERSION
from fastvideo_core.store.lease import Lease
from fastvideo_core.training import resume, run_folder, sharding
from fastvideo_core.training.checkpoints import Checkpoints
from fastvideo_core.training.checks import trained_component
from fastvideo_core.training.corpus import Corpus
from fastvideo_core.training.export import Exporter
from fastvideo_core.training.loader import Loader
from fastvideo_core.training.order import order_for
from fastvideo_core.training.parallel import World
from fastvideo_core.training.run_folder import RunFolder
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.tracking import Tracker
from fastvideo_core.training.trainer import Trainer
from fastvideo_core.training.validation import Validation
from fastvideo_core.training.watchdog import Watchdog


def train(settings: TrainSettings, world: World) -> None:
    torch.backends.cuda.matmul.allow_tf32 = settings.allow_tf32
    with Watchdog(settings.stall_seconds, world.rank) as watchdog, ExitStack() as cleanup:
        _Run(settings, world, cleanup).to_the_end(watchdog)


class _Run:
    def __init__(self, settings: TrainSettings, world: World, cleanup: ExitStack) -> None:
        """All that can be refused is refused before weights load, and before anything in the folder changes."""
        self._settings, self._world, self._folder = settings, world, RunFolder(settings.output_dir)
        self._checkpoints, self._lease = Checkpoints(self._folder), list[Lease]()
        self._tracker: Tracker | None = None  # it and the lease are rank 0's
        self._model = model = open_model(
            world.once(lambda: open_model(settings.model_path, settings.cache).name), settings.cache
        )
        component = trained_component(settings, model)
        self._corpus = corpus = world.once(lambda: Corpus(settings, model))
        world.once(lambda: self._lease.append(cleanup.enter_context(self._folder.held())))
        self._beginning = resume.beginning(settings, corpus, world.once(lambda: model.identity(component)), world)
        found = world.once(lambda: resume.candidates(settings, self._beginning, self._checkpoints))
        self._validation = Validation(settings, corpus, model, world) if settings.log_validation else None

        self._trainer = Trainer(settings, sharding.load(settings, model, component, world), corpus.objective, world)
        self._exporter, self._order = (
            Exporter(settings, model, component, world),
            order_for(corpus, settings, world.data_size),
        )
        self._saved = self._beginning
        if found:
            self._saved = resume.restore(found, self._beginning, self._trainer.optimiser, self._order, world)
        world.once(lambda: self._open_folder(cleanup))

    def to_the_end(self, watchdog: Watchdog) -> None:
        settings, first = self._settings, self._saved.step
        loader, spent = Loader(self._corpus, settings, self._world), 0.0
        self._validate_and_export(first)
        with closing(loader.steps(self._order, settings.max_train_steps - first)) as steps:
            for step in range(first + 1, settings.max_train_steps + 1):
                started = time.perf_counter()
                with watchdog.watching():
                    work = next(steps)
                    waited = time.perf_counter() - started
                    metrics = {"step": step, **self._trainer.step(step, watchdog.each(work.batches))}
                    spent += (took := time.perf_counter() - started)
                    metrics |= {"step_time": took, "avg_step_time": spent / (step - first), "data_time": waited}
                    if settings.held_out_samples and self._is_due(step, settings.held_out_steps):
                        with self._trainer.optimiser.averaged():
                            metrics["held_out_loss"] = self._trainer.evaluate(watchdog.each(loader.held_out()))
                if self._tracker:
                    self._tracker.log(metrics)
                if self._is_due(step, settings.checkpointing_steps):
                    self._save(step, work.order_state)
                self._validate_and_export(step)
        self._export(run_folder.EXPORT, settings.max_train_steps)
        self._world.once(lambda: self._folder.write_json(run_folder.SUMMARY, self._summary(first)))

    def _open_folder(self, cleanup: ExitStack) -> None:
        """Clear away what belongs to work that was lost or discarded."""
        folder, saved = self._folder, self._saved
        own = self._checkpoints.whole()
        is_ours = saved.location in [each.location for each in own]
        if own and saved.location != own[0].location and self._settings.on_change == "restart":
            folder.remove(run_folder.EXPORT)
        if own and not is_ours:
            folder.objects.delete(run_folder.TRACKER_ID)
        folder.write_json(run_folder.SETTINGS, self._settings.model_dump(mode="json"))
        folder.rewind(saved.step if is_ours else -1)
        self._tracker = tracker = Tracker(self._settings, folder, saved.step if is_ours else 0)
        cleanup.push(lambda kind, *_: tracker.close(failed=kind is not None))
        self._checkpoints.keep_only([each for each in own if is_ours and each.step <= saved.step])

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._settings.max_train_steps or bool(every and step % every == 0)

    def _save(self, step: int, order_state: dict[str, Any]) -> None:
        def prepare() -> None:
            if not self._lease[0].is_held():
                raise WorkError(f"Another run took over {self._settings.output_dir} while this one was cut off.")
            assert self._tracker
            self._tracker.flush()

        self._world.once(prepare)
        checkpoint = self._beginning.model_copy(update={"step": step, "order_state": order_state})
        tensors, limit = self._trainer.optimiser.tensors(), self._settings.checkpoints_total_limit
        self._saved = self._checkpoints.save(checkpoint, tensors, self._world, limit)

    def _validate_and_export(self, step: int) -> None:
        """Neither is repeated if its result is there."""
        if self._validation and self._is_due(step, self._settings.validation_steps):
            self._validation.run(step, self._trainer, self._tracker)
        if step and (every := self._settings.weight_only_checkpointing_steps) and step % every == 0:
            self._export(f"{run_folder.EXPORT}-{step}", step)

    def _export(self, name: str, step: int) -> None:
        student = self._corpus.objective.student
        note = {
            "format_version": FORMAT_VERSION,
            "base_model": self._model.name,
            "data_path": self._corpus.sources[0].location,
            "steps": step,
            "checkpoint": self._saved.checksum if self._saved.step == step else None,
            "copies": self._settings.export_copies,
            "student": student and asdict(student),
        }
        with self._trainer.optimiser.averaged():
            self._exporter.export(name, sharding.named_weights(self._trainer.denoiser), note)

    def _summary(self, resumed_from: int) -> dict[str, Any]:
        assert self._tracker
        last = self._tracker.last
        return {
            "steps": self._settings.max_train_steps,
            "resumed_from": resumed_from,
            **{name: last.get(name) for name in ("train_loss", "avg_step_time", "held_out_loss")},
            "samples": self._corpus.samples,
            "ranks": self._world.size,
            "export": self._folder.location(run_folder.EXPORT),
            "metrics": self._folder.location(run_folder.METRICS),
        }

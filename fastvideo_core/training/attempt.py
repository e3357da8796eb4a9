"""One launch of a training run on one rank: resolving the request, resuming, taking steps, saving and exporting.

`world.once(function)` calls the function on rank 0 only, and gives its result to every rank.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import Lease
from fastvideo_core.errors import StoppedError, WorkError
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.models.attention import use_attention_kernel
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.exports import AWAITS_RESTART
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.process.hardware import return_freed_memory
from fastvideo_core.training import run_folder
from fastvideo_core.training.common_settings import SAMPLING_FIELDS
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.loader import Loader, make_sample_order
from fastvideo_core.training.forecast import planner_for
from fastvideo_core.training.memory.planner import DescribedPlan, Planner
from fastvideo_core.training.messages import print_message
from fastvideo_core.training.method import EXPORTED, HIGH_STUDENT, Role
from fastvideo_core.training.monitoring.tracking import Throughput, Tracker
from fastvideo_core.training.monitoring.validation import TrainingValidator, find_other_expert
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.sparsity import log_sparsity_notices
from fastvideo_core.training.network.variants import variants_for_run
from fastvideo_core.training.parallel import World
from fastvideo_core.training.resolve import open_request, resolve_run
from fastvideo_core.training.run_folder import EXPORT, RunFolder, retry_during_outage
from fastvideo_core.training.saving.checkpoints import Checkpoints, checksum
from fastvideo_core.training.saving.disk import check_disk, estimate_disk
from fastvideo_core.training.saving.export import Exporter, diffusers_sampling
from fastvideo_core.training.saving.history import CheckpointMetadata, History
from fastvideo_core.training.saving.publishing import check_unchanged, keep_as_snapshot, recover_exports
from fastvideo_core.training.saving.resume import ResumeRequest, has_same_order, restore
from fastvideo_core.training.settings import TrainSettings
from fastvideo_core.training.status import AttemptTiming
from fastvideo_core.training.stopping import StopRequest, Watchdog
from fastvideo_core.training.summaries import TrainSummary
from fastvideo_core.training.trainer import Trainer

log = logging.getLogger(__name__)
OnStep = Callable[[Mapping[str, Any], int], None]


class Attempt:
    """One launch of a run, until it finishes or is stopped. The methods are in the order of their first calls."""

    def __init__(
        self, settings: TrainSettings, later_runs: list[TrainSettings], world: World, cleanup: ExitStack
    ) -> None:
        """Resolve the request, lock the run's folder, and decide where the run starts."""
        self._world = world
        self._folder = RunFolder(settings.output_dir)
        self._later_folders = [RunFolder(run.output_dir) for run in later_runs]
        self._checkpoints = Checkpoints(self._folder)
        self._trainer_class = settings.method.trainer_class
        self.stop = StopRequest(world)
        self._activity = "load"
        self._step = 0
        self._last_step: int | None = None
        self._started_at = time.time()
        self._tracker: Tracker | None = None  # only rank 0 has a tracker and a lease
        self._lease: Lease | None = None

        # Rank 0 resolves the model's revision, so that all ranks open the same one.
        pinned_name = world.once(lambda: open_model(settings.model_path, settings.cache).name)
        self._model = open_model(pinned_name, settings.cache)
        self._request = world.once(lambda: open_request(settings, self._model))
        self._model = self._model.with_audio(self._request.model.uses_audio)
        self._exporter = Exporter(self._request.settings, self._model, self._request.component, world, self.stop)

        # An empty folder is locked only after the request has been resolved, so that a refusal leaves nothing behind.
        is_new = world.once(lambda: not self._folder.storage.children())
        self._history = world.once(lambda: History.of(self._folder) if is_new else self._lock_folder(cleanup))
        notices = self._resolve(self._history)
        if is_new:
            self._history = world.once(lambda: self._lock_folder(cleanup))
        self.start = world.once(ResumeRequest(self._settings, self._model, self._initial_metadata, self._history).start)
        if self.start.discards:  # a restart gets current defaults, and may hold out rows that were trained on
            self._resolve(history=None)
        else:
            for notice in notices:
                log.warning("%s", notice)

    def _lock_folder(self, cleanup: ExitStack) -> History:
        self._lease = cleanup.enter_context(self._folder.held())
        self._lease.activity = lambda: Activity(step=self._activity, done=self._step, total=self._last_step)
        recover_exports(self._folder)
        return History.of(self._folder)

    def _resolve(self, history: History | None) -> list[str]:
        """Settle the run's settings, rows and memory plan. Return notices about old defaults that the run keeps."""
        resolved = self._world.once(lambda: resolve_run(self._request, history, self._world))
        self._settings: TrainSettings = resolved.settings
        self._last_step = self._settings.max_train_steps
        self._data: TrainingData = resolved.data
        self._initial_metadata: CheckpointMetadata = resolved.initial_metadata
        self.planner: Planner = planner_for(self._settings, self._model, self._data, self._world)
        return resolved.notices

    def report_done(self) -> TrainSummary:
        """Return the stored summary of a run that had already finished."""
        assert self._history.summary
        self._folder.storage.delete(AWAITS_RESTART)
        if self._history.settings:  # `fvflow compare` takes its prompts and extra LoRAs from there
            monitoring = self._settings.model_dump(mode="json", include=SAMPLING_FIELDS)
            self._folder.write_json(run_folder.SETTINGS, self._history.settings | monitoring)
        log.warning("The run in %s is finished, so nothing is trained.", self._settings.output_dir)
        update = {"resumed_from": self._settings.max_train_steps, "export": self._folder.location(EXPORT)}
        return self._write_summary(self._history.summary.model_copy(update=update))

    def _write_summary(self, summary: TrainSummary) -> TrainSummary:
        self._folder.write_json(run_folder.SUMMARY, summary.model_dump())
        return summary

    def load(self, cleanup: ExitStack) -> None:
        """Load the networks and resume. Every check runs before weights are loaded or stored results are changed."""
        settings = self._settings
        world = self._world
        data = self._data
        for notice in data.notices(settings):
            log.warning("%s", notice)
        log_sparsity_notices(settings)
        if plan_notice := self.planner.check():
            log.warning("%s", plan_notice)
        plan = self.planner.plan
        if plan.streamed_blocks and world.device.type == "cpu":
            return_freed_memory()
        if plan.cpu_offload:
            self._world = world = world.offloading()
        world.once(self._check_disk)
        data.objective.cleans_text = all(checkpoint.cleans_text for checkpoint in self.start.checkpoints)
        data.objective = world.once(lambda: data.objective.prepared(world.device))
        self._validation = TrainingValidator(settings, data, self._model, world) if settings.log_validation else None
        if not self._history.settings:  # first, or the next attempt would mistake this one's files for someone else's
            world.once(lambda: self._folder.write_json(run_folder.SETTINGS, settings.model_dump(mode="json")))
        self._checkpoints.check_writable(world)
        world.once(lambda: data.pin(settings.output_dir, self._history.datasets))

        earlier = self.start.checkpoints[0].variants if self.start.checkpoints else None
        variants, self._races = world.once(lambda: variants_for_run(self.planner, data, world.device, earlier))
        choices = {"variants": variants, "cleans_text": data.objective.cleans_text}
        self._initial_metadata = self._initial_metadata.model_copy(update=choices)
        cleanup.enter_context(use_attention_kernel(variants["attention"], world.device))

        starts = settings.method.starting_models(settings, self._model)  # each rank opens its machine's own copies
        others = sharding.networks_on(settings, starts, self._load_network)
        denoiser = others.pop(EXPORTED)
        if settings.follows_high_student:
            (load_high_student,) = world.once(lambda: find_other_expert(settings, self._model)).values()
            others[HIGH_STUDENT] = load_high_student(world, plan.for_other_expert(len(denoiser.blocks)))
        self._trainer: Trainer = self._trainer_class(settings, denoiser, data.objective, world, plan, others)
        self._order = make_sample_order(data, settings, world.data_size)
        self._last_checkpoint = self._initial_metadata
        if self.start.checkpoints:
            origin = self._initial_metadata.origin
            self._last_checkpoint = restore(self.start, origin, self._trainer, world, self._mark_damaged)
            if has_same_order(self._last_checkpoint, self._initial_metadata, data):
                self._order.restore(self._last_checkpoint.order_state)
            if not self.start.is_changed and self._last_checkpoint.data_ranks == world.data_size:
                self._trainer.sampled_backward.records = dict(self._last_checkpoint.variance_records)
        self._trainer.sampled_backward.check_for_stop = self.stop.check_together
        self._first_update = self._trainer.optimiser.updates
        self._step = self._last_checkpoint.step
        self._trainer.schedule_sparsity(self._step)
        self._order_state = self._last_checkpoint.order_state
        world.once(lambda: self._prepare_folder(cleanup))

    def _check_disk(self) -> None:
        need = estimate_disk(self._settings, self._model, self._request.component, self._exporter.copied_bytes())
        step = max((checkpoint.step for checkpoint in self.start.checkpoints), default=0)
        check_disk(self._settings, need, step, discards=self.start.discards)
        if self.start.discards or step < self._settings.max_train_steps:
            for name in self._folder.exports_after(0 if self.start.discards else step):
                check_unchanged(self._folder, name)

    def _load_network(self, base: Model, role: Role, further: list[str]) -> Denoiser:
        settings = self._settings
        plan = self.planner.plan
        start = self._request.initial_lora if role == "exported" or not settings.method.shares_base else None
        component = self._request.component
        denoiser = sharding.load(settings, base, component, self._world, plan, role=role, start=start, further=further)
        compiles = self._initial_metadata.variants["training"] == "compiled"
        sharding.arrange_blocks(denoiser, plan, self._world.device, compiles=compiles)
        return denoiser

    def _mark_damaged(self, checkpoint: CheckpointMetadata) -> None:
        if self._is_in_run_folder(checkpoint):
            self._world.once(lambda: self._checkpoints.mark_damaged(checkpoint))

    def _is_in_run_folder(self, checkpoint: CheckpointMetadata) -> bool:
        return any(checkpoint.location == stored.location for stored in self._history.checkpoints)

    def _prepare_folder(self, cleanup: ExitStack) -> None:
        """Rewind the folder to the resumed step. Except in a restart, exports and checkpoints stay until replaced."""
        folder = self._folder
        # A run that does not resume from its own checkpoint rewinds to -1, which also removes the results of step 0.
        step = self._last_checkpoint.step if self._is_in_run_folder(self._last_checkpoint) else -1
        if self.start.discards:
            for later in self._later_folders:
                if later.has_started():
                    later.storage.write(AWAITS_RESTART, b"1")
            folder.discard_exports(after=step)
            self._checkpoints.keep_only([stored for stored in self._history.checkpoints if stored.step <= step])
        folder.storage.delete(AWAITS_RESTART)
        folder.rewind(step)
        folder.write_json(run_folder.INITIAL_METADATA, self._initial_metadata.model_dump(mode="json"))
        folder.write_json(run_folder.SETTINGS, self._settings.model_dump(mode="json"))
        logged_steps, step_seconds = folder.metrics().get("step_time", ([], []))
        earlier = AttemptTiming.read(folder)
        self._timing = AttemptTiming(
            first_step=max(step, 0),
            ranks=self._world.size,
            on_gpus=self._world.device.type == "cuda",
            started_at=self._started_at,
            earlier=earlier.costs(logged_steps, step_seconds).spent_in_all,
            validation_seconds=earlier.validation_seconds if self._validation else 0,
        )
        self._record_time()
        cleanup.callback(self._record_time)
        self._tracker = tracker = Tracker(self._settings, folder, max(step, 0))
        cleanup.push(lambda error_type, *_: tracker.close(failed=error_type is not None))

    def _record_time(self) -> None:
        """Record how long this attempt has taken. A storage error here must not end the run or hide another error."""
        self._timing.seconds = time.time() - self._started_at
        try:
            if self._lease and self._lease.is_held():
                self._folder.write_json(run_folder.ATTEMPT, self._timing.model_dump())
        except storage_errors():
            pass

    def train_until_done(self, watchdog: Watchdog, on_step: OnStep | None) -> TrainSummary:
        """Train until the last step or a stop signal. A resumed run repeats an interrupted validation or export."""
        try:
            return self._take_steps(watchdog, on_step)
        except StoppedError:
            self._save()
            if self._step and self._settings.snapshot_interval and self._weights_match_settings():
                self._export(f"{EXPORT}-{self._step}", self._step, is_snapshot=True)
            message = self._world.once(self._folder.interruption)
            if self._world.rank == 0:
                print_message("stopped", message)
            raise StoppedError(message) from None

    def _take_steps(self, watchdog: Watchdog, on_step: OnStep | None) -> TrainSummary:
        settings = self._settings
        first_step = self._last_checkpoint.step
        total_seconds = 0.0
        loader = Loader(self._data, settings, self._world)
        throughput = Throughput(settings, self._model, self._world)
        self._validate_and_export(first_step)
        with closing(loader.steps(self._order, settings.max_train_steps - first_step)) as steps:
            for step in range(first_step + 1, settings.max_train_steps + 1):
                self._activity = "train"
                self._trainer.schedule_sparsity(step)
                started = time.perf_counter()
                with watchdog.watching():
                    work = next(steps)
                    data_seconds = time.perf_counter() - started
                    metrics = {"step": step, **self._trainer.step(step, watchdog.each(work.batches))}
                    seconds = time.perf_counter() - started
                    total_seconds += seconds
                    average = total_seconds / (step - first_step)
                    metrics |= {"step_time": seconds, "avg_step_time": average, "data_time": data_seconds}
                    metrics |= throughput.of(work.batches, seconds, self._trainer.denoiser.sparsity)
                    if self._data.held_out and self._is_due(step, settings.held_out_steps):
                        with self._trainer.optimiser.averaged():
                            metrics["held_out_loss"] = self._trainer.evaluate(watchdog.each(loader.held_out()))
                self._step = step
                self._order_state = work.order_state
                if self._tracker:
                    self._tracker.log(metrics)
                if on_step:
                    on_step(metrics, settings.max_train_steps)
                if self._is_due(step, settings.checkpointing_steps):
                    self._save()
                self.stop.check_together()
                self._validate_and_export(step)
        if settings.snapshot_interval:  # an extended run's former last step may turn out to be its best
            self._world.once(lambda: keep_as_snapshot(self._folder, settings.max_train_steps))
        self._export(EXPORT, settings.max_train_steps)
        summary = self._world.once(lambda: self._write_summary(self._summary(first_step)))
        self._world.once(lambda: self._data.unpin(settings.output_dir))
        return summary

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._settings.max_train_steps or _is_multiple(step, every)

    def _save(self) -> None:
        if self._step == self._last_checkpoint.step:
            return

        def check_lease_and_flush() -> None:
            assert self._lease
            if not self._lease.is_held():
                raise WorkError(f"Another run took over {self._settings.output_dir} while this one was cut off.")
            assert self._tracker
            self._tracker.flush()
            self._record_time()

        self._activity = "save"
        self._world.once(lambda: retry_during_outage(check_lease_and_flush))
        optimisers = self._trainer.optimisers.items()
        updates = {name: optimiser.updates for name, optimiser in optimisers if optimiser.updates != self._step}
        progress = {"step": self._step, "order_state": self._order_state, "updates": updates}
        progress["averaged_updates"] = self._trainer.optimiser.averaged_updates
        progress["variance_records"] = dict(self._trainer.sampled_backward.records)
        checkpoint = self._initial_metadata.model_copy(update=progress)
        limit = self._settings.checkpoints_total_limit
        self._last_checkpoint = self._checkpoints.save(checkpoint, self._trainer.tensors(), self._world, limit)

    def _validate_and_export(self, step: int) -> None:
        """Run the validation and the export that are due at this step, unless their results already exist."""
        if self._validation and self._is_due(step, self._settings.validation_steps):
            self._activity = "validate"
            with self.stop.during_validation(self._model.family.decoder_class()):
                self._validation.run(step, self._trainer, self._tracker)
            if self._tracker and self._validation.seconds:
                self._timing.validation_seconds = self._validation.seconds
                self._record_time()
        if not step or not self._weights_match_settings():
            return
        if _is_multiple(step, self._settings.weight_only_checkpointing_steps):
            self._export(f"{EXPORT}-{step}", step)
        elif _is_multiple(step, self._settings.snapshot_interval):
            self._export(f"{EXPORT}-{step}", step, is_snapshot=True)

    def _weights_match_settings(self) -> bool:
        """Whether the weights may be exported. After a change of data or settings, they need one update first."""
        return not self.start.is_changed or self._trainer.optimiser.updates > self._first_update

    def _export(self, name: str, step: int, *, is_snapshot: bool = False) -> None:
        self._activity = "export"
        student = self._data.objective.student
        with self._trainer.optimiser.averaged():
            metadata = self._data.origin.replace(
                method_settings=self._settings.exported_method_settings,
                expert=self._settings.expert,
                steps=step,
                checkpoint=self._last_checkpoint.checksum if self._last_checkpoint.step == step else None,
                weights="average" if self._settings.ema_decay else "trained",
                weights_checksum=checksum(self._trainer.optimiser.weights, self._world),
                student=asdict(student) if student else None,
                sampling=diffusers_sampling(student) if student else None,
                vsa_sparsity=self._trainer.denoiser.sparsity,
            )
            weights = sharding.named_weights(self._trainer.denoiser)
            self._exporter.export(name, weights, metadata, is_snapshot=is_snapshot)

    def _summary(self, resumed_from: int) -> TrainSummary:
        assert self._tracker
        last = self._tracker.last
        plan = self.planner.plan
        return TrainSummary(
            steps=self._settings.max_train_steps,
            resumed_from=resumed_from,
            train_loss=last.get("train_loss"),
            avg_step_time=last.get("avg_step_time"),
            held_out_loss=last.get("held_out_loss"),
            samples=self._data.samples,
            ranks=self._world.size,
            plan=DescribedPlan(**asdict(plan), description=str(plan)),
            variants=self._initial_metadata.variants,
            races=self._races,
            **self._trainer.sampled_backward.choice_for_longest(),
            export=self._folder.location(EXPORT),
            metrics=self._folder.location(run_folder.METRICS),
        )


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

"""A training run on one rank, from its checks to its export."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from fastvideo_core.dataset.activity import Activity
from fastvideo_core.dataset.lease import Lease
from fastvideo_core.errors import FvflowError, RequestError, StoppedError, WorkError
from fastvideo_core.files.backoff import storage_errors
from fastvideo_core.models.attention import use_attention_kernel
from fastvideo_core.models.denoiser import Denoiser
from fastvideo_core.models.devices import is_out_of_memory, release_memory
from fastvideo_core.models.exports import AWAITS_RESTART
from fastvideo_core.models.families import open_model
from fastvideo_core.models.model import Model
from fastvideo_core.models.racing import Racer
from fastvideo_core.models.variants import RaceResult
from fastvideo_core.training import run_folder
from fastvideo_core.training.checks import check_idle_settings
from fastvideo_core.training.data.datasets import TrainingData
from fastvideo_core.training.data.loader import Loader, make_sample_order
from fastvideo_core.training.experts import combine_runs, split_into_runs
from fastvideo_core.training.forecast import planner_for
from fastvideo_core.training.memory.planner import DescribedPlan, Planner
from fastvideo_core.training.messages import print_message
from fastvideo_core.training.method import EXPORTED, Role
from fastvideo_core.training.monitoring.tracking import Throughput, Tracker
from fastvideo_core.training.monitoring.validation import TrainingValidator
from fastvideo_core.training.network import sharding
from fastvideo_core.training.network.variants import choose_variants
from fastvideo_core.training.parallel import World, join_world, launched_ranks
from fastvideo_core.training.resolve import open_request, resolve_run
from fastvideo_core.training.run_folder import RunFolder, full_disk_errors, retry_during_outage
from fastvideo_core.training.saving import resume
from fastvideo_core.training.saving.checkpoints import Checkpoints, checksum
from fastvideo_core.training.saving.disk import check_disk, estimate_disk
from fastvideo_core.training.saving.export import Exporter, diffusers_sampling
from fastvideo_core.training.saving.history import CheckpointMetadata, History
from fastvideo_core.training.saving.publishing import check_replaceable, recover_exports
from fastvideo_core.training.settings import TrainSettings, with_dataset_defaults
from fastvideo_core.training.status import AttemptTiming
from fastvideo_core.training.stopping import StopRequest, Watchdog
from fastvideo_core.training.summaries import TrainSummary
from fastvideo_core.training.trainer import Trainer

log = logging.getLogger(__name__)

_VARIABLES = ("GLOO_SOCKET_IFNAME", "WANDB_ERROR_REPORTING")  # to which a run gives defaults

OnStep = Callable[[Mapping[str, Any], int], None]


def train_model(
    settings: TrainSettings | Mapping[str, Any], *, on_progress: Callable[[str, int, int], None] | None = None
) -> TrainSummary:
    """Train in this process, as the only rank or as one rank of the caller's torchrun, and export the model.

    It resumes as `fvflow train` does. `on_progress` is called after each step with "train", the step and the last step.
    """
    settings = TrainSettings.coerce(settings)
    if settings.dry_run:
        raise RequestError("A dry run trains no model. Leave out dry_run, or call forecast_training.")
    ranks, nodes = launched_ranks()[1], settings.nnodes or 1
    if (asked := (settings.ranks_per_node or 0) * nodes or max(nodes, ranks)) != ranks:
        raise RequestError(
            f"The settings ask for {asked} ranks, and this program runs as {ranks}. Start it under a torchrun with "
            "that many, or leave out nproc_per_node, num_gpus and nnodes, or use `fvflow train`, which starts them."
        )
    if dist.is_initialized():
        raise RequestError(
            "Training forms a process group of its own, and this process has one. Call "
            "torch.distributed.destroy_process_group() first."
        )
    with _restoring_process(), join_world(settings) as world:
        return train(
            settings, world, on_progress and (lambda metrics, last: on_progress("train", metrics["step"], last))
        )


@contextmanager
def _restoring_process() -> Iterator[None]:
    with ExitStack() as undo:
        for name in set(_VARIABLES) - os.environ.keys():
            undo.callback(os.environ.pop, name, None)
        undo.callback(setattr, sys, "excepthook", sys.excepthook)  # which torch wraps for each process group
        products = torch.backends.cuda.matmul  # which --allow-tf32 sets
        undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
        with suppress(RuntimeError):  # torch refuses to tell once the caller has set the above
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield


def train(settings: TrainSettings, world: World, on_step: OnStep | None = None) -> TrainSummary:
    """Train to the end, from where the run's folder says. `on_step` is given each step's metrics, and the last step."""
    summaries = []
    runs = world.once(
        lambda: split_into_runs(with_dataset_defaults(settings), open_model(settings.model_path, settings.cache))
    )
    world.once(lambda: check_idle_settings(runs[0]))
    for number, each in enumerate(runs):
        summaries.append(_train_one(each, runs[number + 1 :], world, on_step))
        release_memory()
    return world.once(lambda: combine_runs(settings, summaries))


def _train_one(
    settings: TrainSettings, later_runs: list[TrainSettings], world: World, on_step: OnStep | None
) -> TrainSummary:
    torch.backends.cuda.matmul.allow_tf32 = settings.allow_tf32
    with (
        Watchdog(settings.stall_seconds, world.rank) as watchdog,
        full_disk_errors(settings.output_dir),
        ExitStack() as cleanup,
    ):
        signals = cleanup.enter_context(ExitStack())  # the last to end, so that a repeated signal spares the cleanup
        run = _Attempt(settings, later_runs, world, cleanup)
        if run.start.is_done:
            return world.once(run.report_done)
        try:
            run.load(cleanup)
            signals.enter_context(run.stop.listening(watchdog.hurry))
            return run.to_the_end(watchdog, on_step)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, FvflowError) or not is_out_of_memory(error):
                raise
            raise run.planner.out_of_memory_error() from error


class _Attempt:
    """One attempt at a run. Its methods stand in the order in which they are first called."""

    def __init__(
        self, settings: TrainSettings, later_runs: list[TrainSettings], world: World, cleanup: ExitStack
    ) -> None:
        """Resolve the request, take the run's folder, and decide where the run starts."""
        self._world = world
        self._folder = RunFolder(settings.output_dir)
        self._later_folders = [RunFolder(each.output_dir) for each in later_runs]
        self._checkpoints = Checkpoints(self._folder)
        self._trainer_class = settings.method.trainer_class
        self.stop = StopRequest(world)
        self._doing = "load"
        self._step = 0
        self._started_at = time.time()
        self._tracker: Tracker | None = None  # it and the lease are rank 0's
        self._lease: Lease | None = None

        # Rank 0 pins the model's revision, so that all ranks open the same.
        pinned_name = world.once(lambda: open_model(settings.model_path, settings.cache).name)
        self._model = open_model(pinned_name, settings.cache)
        self._request = world.once(lambda: open_request(settings, self._model))
        self._component = self._request.component
        self._exporter = Exporter(self._request.settings, self._model, self._component, world, self.stop)

        is_new = world.once(lambda: not self._folder.storage.children())  # then a refusal leaves nothing behind
        self._history = world.once(lambda: History.of(self._folder) if is_new else self._take_folder(cleanup))
        notices = self._resolve(self._history)
        if is_new:
            self._history = world.once(lambda: self._take_folder(cleanup))
        self.start = world.once(lambda: resume.start(self._settings, self._model, self._beginning, self._history))
        if self.start.discards:  # it takes today's defaults, and may hold out what the discarded weights have seen
            self._resolve(None)
        else:
            for notice in notices:
                log.warning("%s", notice)

    def _take_folder(self, cleanup: ExitStack) -> History:
        self._lease = cleanup.enter_context(self._folder.held())
        self._lease.activity = lambda: Activity(step=self._doing, done=self._step)
        recover_exports(self._folder)
        return History.of(self._folder)

    def _resolve(self, history: History | None) -> list[str]:
        """Settle the run's settings, rows and memory plan. Return notices of the defaults that it keeps."""
        resolved = self._world.once(lambda: resolve_run(self._request, history, self._world))
        self._settings: TrainSettings = resolved.settings
        self._data: TrainingData = resolved.data
        self._beginning: CheckpointMetadata = resolved.beginning
        self.planner: Planner = planner_for(self._settings, self._model, self._data, self._world)
        return resolved.notices

    def report_done(self) -> TrainSummary:
        assert self._history.summary
        self._folder.storage.delete(AWAITS_RESTART)
        log.warning("The run in %s is finished, so nothing is trained.", self._settings.output_dir)
        now = {"resumed_from": self._settings.max_train_steps, "export": self._folder.location(run_folder.EXPORT)}
        return self._record(self._history.summary.model_copy(update=now))

    def _record(self, summary: TrainSummary) -> TrainSummary:
        self._folder.write_json(run_folder.SUMMARY, summary.model_dump())
        return summary

    def load(self, cleanup: ExitStack) -> None:
        """Load the networks and resume. All refusals come before weights load, and before any result changes."""
        settings = self._settings
        world = self._world
        data = self._data
        for notice in data.notices(settings):
            log.warning("%s", notice)
        if told := self.planner.check():
            log.warning("%s", told)
        plan = self.planner.plan
        if plan.cpu_offload:
            self._world = world = world.offloading()
        world.once(self._check_disk)
        data.objective.cleans_text = all(each.cleans_text for each in self.start.checkpoints)
        data.objective = world.once(lambda: data.objective.prepared(world.device))
        self._validation = TrainingValidator(settings, data, self._model, world) if settings.log_validation else None
        world.once(self._claim_folder)
        self._checkpoints.try_saving(world)
        world.once(lambda: data.pin(settings.output_dir, self._history.datasets))

        variants, self._races = world.once(self._choose_variants)
        self._beginning = self._beginning.model_copy(
            update={"variants": variants, "cleans_text": data.objective.cleans_text}
        )
        cleanup.enter_context(use_attention_kernel(variants["attention"], world.device))

        starts = settings.method.starting_models(settings, self._model)  # each rank opens them on its own machine
        others = sharding.networks_on(settings, starts, self._load_network)
        denoiser = others.pop(EXPORTED)
        self._trainer: Trainer = self._trainer_class(settings, denoiser, data.objective, world, plan, others)
        self._order = make_sample_order(data, settings, world.data_size)
        self._saved = self._beginning
        if self.start.checkpoints:
            self._saved = resume.restore(self.start, self._beginning, self._trainer, world, self._set_aside)
            if resume.has_same_order(self._saved, self._beginning, data):
                self._order.restore(self._saved.order_state)
        self._first_update = self._trainer.optimiser.updates
        self._step = self._saved.step
        self._order_state = self._saved.order_state
        world.once(lambda: self._open_folder(cleanup))

    def _check_disk(self) -> None:
        need = estimate_disk(self._settings, self._model, self._component, self._exporter.copied_bytes())
        step = max((each.step for each in self.start.checkpoints), default=0)
        check_disk(self._settings, need, step, discards=self.start.discards)
        if self.start.discards or step < self._settings.max_train_steps:
            check_replaceable(self._folder, after=0 if self.start.discards else step)

    def _claim_folder(self) -> None:
        """Write the settings, or the next attempt would take what this one writes for someone else's."""
        if not self._history.settings:
            self._folder.write_json(run_folder.SETTINGS, self._settings.model_dump(mode="json"))

    def _choose_variants(self) -> tuple[dict[str, str], list[RaceResult]]:
        settings = self._settings
        racer = Racer(settings.variants, settings.cache, self._world.device)
        earlier = self.start.checkpoints[0].variants if self.start.checkpoints else None
        varies = any(source.tokens.min() < self.planner.work.longest for source in self._data.sources)
        shape = self._data.largest_shape
        chosen = choose_variants(settings, self._model, self.planner.plan, shape, racer, earlier, sizes_vary=varies)
        return chosen, racer.races

    def _load_network(self, base: Model, role: Role, further: list[str]) -> Denoiser:
        plan = self.planner.plan
        start = self._request.lora_start if role == "exported" or not self._settings.method.shares_base else None
        denoiser = sharding.load(
            self._settings, base, self._component, self._world, plan, role=role, start=start, further=further
        )
        compiles = self._beginning.variants["training"] == "compiled"
        sharding.arrange_blocks(denoiser, plan, self._world.device, compiles=compiles)
        return denoiser

    def _set_aside(self, checkpoint: CheckpointMetadata) -> None:
        if self._is_own(checkpoint):
            self._world.once(lambda: self._checkpoints.set_aside(checkpoint))

    def _is_own(self, checkpoint: CheckpointMetadata) -> bool:
        return any(checkpoint.location == each.location for each in self._history.checkpoints)

    def _open_folder(self, cleanup: ExitStack) -> None:
        """Rewind the folder. Unless this is a restart, each export and checkpoint stays until it is replaced."""
        folder = self._folder
        step = self._saved.step if self._is_own(self._saved) else -1
        if self.start.discards:
            for later in self._later_folders:
                if later.storage.size(run_folder.SETTINGS):
                    later.storage.write(AWAITS_RESTART, b"1")
            folder.discard_exports(after=step)
            self._checkpoints.keep_only([each for each in self._history.checkpoints if each.step <= step])
        folder.storage.delete(AWAITS_RESTART)
        folder.rewind(step)
        folder.write_json(run_folder.BEGINNING, self._beginning.model_dump(mode="json"))
        folder.write_json(run_folder.SETTINGS, self._settings.model_dump(mode="json"))
        self._attempt = AttemptTiming(
            first_step=max(step, 0),
            ranks=self._world.size,
            on_gpus=self._world.device.type == "cuda",
            started_at=self._started_at,
            earlier=AttemptTiming.read(folder).costs(*folder.metrics().get("step_time", ([], []))).spent_in_all,
        )
        self._record_time()
        cleanup.callback(self._record_time)
        self._tracker = tracker = Tracker(self._settings, folder, max(step, 0))
        cleanup.push(lambda kind, *_: tracker.close(failed=kind is not None))

    def _record_time(self) -> None:
        """Note how long this attempt has taken. That is not worth ending the run for, nor hiding its own error."""
        self._attempt.seconds = time.time() - self._started_at
        try:
            if self._lease and self._lease.is_held():
                self._folder.write_json(run_folder.ATTEMPT, self._attempt.model_dump())
        except storage_errors():
            pass

    def to_the_end(self, watchdog: Watchdog, on_step: OnStep | None) -> TrainSummary:
        """Train to the end or to a signal. A validation or an export is then given up, for the resumed run to make."""
        try:
            return self._take_steps(watchdog, on_step)
        except StoppedError:
            self._save()
            if self._step and self._settings.snapshot_interval and self._can_describe_weights():
                self._export(f"{run_folder.EXPORT}-{self._step}", self._step, is_snapshot=True)
            message = self._world.once(self._folder.interruption)
            if self._world.rank == 0:
                print_message("stopped", message)
            raise StoppedError(message) from None

    def _take_steps(self, watchdog: Watchdog, on_step: OnStep | None) -> TrainSummary:
        settings = self._settings
        first = self._saved.step
        spent = 0.0
        loader = Loader(self._data, settings, self._world)
        throughput = Throughput(settings, self._model, self._world)
        self._validate_and_export(first)
        with closing(loader.steps(self._order, settings.max_train_steps - first)) as steps:
            for step in range(first + 1, settings.max_train_steps + 1):
                self._doing = "train"
                started = time.perf_counter()
                with watchdog.watching():
                    work = next(steps)
                    waited = time.perf_counter() - started
                    metrics = {"step": step, **self._trainer.step(step, watchdog.each(work.batches))}
                    took = time.perf_counter() - started
                    spent += took
                    metrics |= {"step_time": took, "avg_step_time": spent / (step - first), "data_time": waited}
                    metrics |= throughput.of(work.batches, took)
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
        self._export(run_folder.EXPORT, settings.max_train_steps)
        summary = self._world.once(lambda: self._record(self._summary(first)))
        self._world.once(lambda: self._data.unpin(settings.output_dir))
        return summary

    def _is_due(self, step: int, every: int) -> bool:
        return step == self._settings.max_train_steps or _is_multiple(step, every)

    def _save(self) -> None:
        if self._step == self._saved.step:
            return

        def prepare() -> None:
            assert self._lease
            if not self._lease.is_held():
                raise WorkError(f"Another run took over {self._settings.output_dir} while this one was cut off.")
            assert self._tracker
            self._tracker.flush()
            self._record_time()

        self._doing = "save"
        self._world.once(lambda: retry_during_outage(prepare))
        updates = {name: each.updates for name, each in self._trainer.optimisers.items() if each.updates != self._step}
        progress = {"step": self._step, "order_state": self._order_state, "updates": updates}
        progress["averaged_updates"] = self._trainer.optimiser.averaged_updates
        checkpoint = self._beginning.model_copy(update=progress)
        limit = self._settings.checkpoints_total_limit
        self._saved = self._checkpoints.save(checkpoint, self._trainer.tensors(), self._world, limit)

    def _validate_and_export(self, step: int) -> None:
        """Validate and export where they are due, unless their results are there."""
        if self._validation and self._is_due(step, self._settings.validation_steps):
            self._doing = "validate"
            with self.stop.during_validation(self._model.family.decoder_class()):
                self._validation.run(step, self._trainer, self._tracker)
        if not step or not self._can_describe_weights():
            return
        if _is_multiple(step, self._settings.weight_only_checkpointing_steps):
            self._export(f"{run_folder.EXPORT}-{step}", step)
        elif _is_multiple(step, self._settings.snapshot_interval):
            self._export(f"{run_folder.EXPORT}-{step}", step, is_snapshot=True)

    def _can_describe_weights(self) -> bool:
        """Whether the run's data and settings are true of the weights. After a change, that takes an update."""
        return not self.start.is_changed or self._trainer.optimiser.updates > self._first_update

    def _export(self, name: str, step: int, *, is_snapshot: bool = False) -> None:
        self._doing = "export"
        student = self._data.objective.student
        with self._trainer.optimiser.averaged():
            metadata = self._data.origin.replace(
                method_settings=self._settings.exported_method_settings,
                expert=self._settings.expert,
                steps=step,
                checkpoint=self._saved.checksum if self._saved.step == step else None,
                weights="average" if self._settings.ema_decay else "trained",
                weights_checksum=checksum(self._trainer.optimiser.weights, self._world),
                student=asdict(student) if student else None,
                sampling=diffusers_sampling(student) if student else None,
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
            variants=self._beginning.variants,
            races=self._races,
            export=self._folder.location(run_folder.EXPORT),
            metrics=self._folder.location(run_folder.METRICS),
        )


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

"""The `flow` decorator of all our flows. It wraps Prefect's, and adds the run's page, progress and signal handling."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, get_type_hints

import prefect
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.task_runners import ThreadPoolTaskRunner

from fastvideo_core.config.settings import Settings, flag
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.summary import Summary
from flows.work.jobs import run_job
from flows.work.notifications import notify_of_refusal
from tasks.executor import MAX_THREADS
from tasks.runtime.dead_runs import label_with_process
from tasks.runtime.processes import turn_off_telemetry
from tasks.runtime.signals import command_signal_handler
from tasks.settings import JobSettings, unfold_form
from tasks.ui.failure import forget_failure, quiet_expected_errors, show_failure
from tasks.ui.live_link import show_live_link
from tasks.ui.page import show_summary, show_warnings
from tasks.ui.progress import Bar
from tasks.ui.runs import clear_artifacts, publish_to_page, watched_runs, worded_for_page
from tasks.ui.terminal import keep_logs_printable
from tasks.ui.wording import FormWording

FlowSettings = TypeVar("FlowSettings", bound=JobSettings)


class FlowResult(dict[str, Any]):
    """What a flow returns: the fields of its summary. Our own callers take the typed `summary`."""

    summary: Summary


def flow(
    name: str, *, shows_stages: bool = False
) -> Callable[[Callable[[FlowSettings], Summary]], prefect.Flow[[FlowSettings], FlowResult]]:
    """Make a Prefect flow of a function that returns a summary, which is then shown on the run's page.

    With `shows_stages`, the page also repeats the logs and artifacts of the flow's subflows.
    """

    def decorate(function: Callable[[FlowSettings], Summary]) -> prefect.Flow[[FlowSettings], FlowResult]:
        settings_class: type[FlowSettings] = get_type_hints(function)["settings"]

        @functools.wraps(function)
        def run(settings: FlowSettings) -> FlowResult:
            turn_off_telemetry()  # the command line does this too, but a Prefect worker bypasses it
            keep_logs_printable()
            quiet_expected_errors()
            context = FlowRunContext.get()
            flow_run = context.flow_run if context else None
            assert flow_run is not None
            # `run_stages` names each subflow's run after its stage. The names that Prefect makes up have a hyphen.
            stage = flow_run.name if flow_run.parent_task_run_id and "-" not in flow_run.name else name
            wording = FormWording(settings_class) if flow_run.deployment_id else None
            with publish_to_page(stage, flow_run.id, shows_stages=shows_stages, wording=wording):
                if flow_run.run_count > 1:  # the UI's Retry reuses the flow run, whose page still shows the failure
                    clear_artifacts()
                    forget_failure()
                label_with_process(flow_run)
                try:
                    settings = _parsed(stage, settings_class, settings, wording)
                    show_live_link(settings.job_folder)
                    with command_signal_handler(), Bar(name):
                        summary = run_job(stage, settings, lambda: function(settings))
                except (Exception, KeyboardInterrupt, TerminationSignal) as error:
                    show_failure(flow_run, error)
                    show_warnings()
                    if watched_runs()[0].wording and isinstance(error, FvflowError):
                        error.args = (worded_for_page(str(error)),)  # for the run's state, and for any parent run
                    raise
                show_summary(summary)
                show_warnings()
                result = FlowResult(summary.as_dict_with_footer())
                result.summary = summary
                return result

        runner: Any = ThreadPoolTaskRunner(max_workers=MAX_THREADS)
        # `run` validates the settings itself, so that a mistake gets our message, and a page that shows it.
        return prefect.flow(name=name, persist_result=False, task_runner=runner, validate_parameters=False)(run)

    return decorate


def _parsed(name: str, settings_class: type[FlowSettings], given: Any, wording: FormWording | None) -> FlowSettings:
    if isinstance(given, settings_class):
        return given
    try:
        if not wording:
            return settings_class.parse(given)
        settings = settings_class.parse(given, wording.spell)
        _refuse_relative_paths(settings)
    except RequestError as error:
        if isinstance(given, Mapping):  # the run may have been queued or scheduled for hours
            notify_of_refusal(name, unfold_form(given).get("notify"), error)
        raise
    return settings


def _refuse_relative_paths(settings: Settings) -> None:
    """Refuse relative paths under a Prefect worker, which runs in a temporary folder and then deletes it."""
    working_dir = os.getcwd()
    if not (working_dir.endswith("prefect") and os.path.samefile(os.path.dirname(working_dir), tempfile.gettempdir())):
        return
    for name, value in _string_settings("settings", settings.model_dump()):
        if value == working_dir or value.startswith(working_dir + os.sep):
            raise RequestError(
                f"{flag(name)} is the relative path {os.path.relpath(value)}, and a worker runs in a temporary folder "
                "that it deletes afterwards. Give an absolute path or a URL."
            )


def _string_settings(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each string within nested settings, with the name of its setting."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _string_settings(key, inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _string_settings(name, inner)

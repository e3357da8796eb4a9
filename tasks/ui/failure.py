"""Says why a flow run has failed or was stopped, and what to do next: in its log, in an artifact, and in its banner."""

import json
import logging
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote

from fastvideo_core.downsample import shorten
from fastvideo_core.errors import FvflowError, RequestError, StoppedError
from fastvideo_core.files.backoff import message_of
from fastvideo_core.files.markdown import command_block, escape_markdown
from fastvideo_core.files.text import printable, storable
from fastvideo_core.summary import RerunAdvice
from tasks.runtime.signals import signal_errors
from tasks.ui.page import show_summary
from tasks.ui.runs import Artifact, deployment_url, log_line, set_label, worded_for_page

if TYPE_CHECKING:
    from prefect.client.schemas import FlowRun

_LABEL = "fvflow.failure"  # banner.html reads it
_MAX_CAUSE_LENGTH = 2000
_WORK_IS_KEPT = "Finished work is kept, and only what is missing is done."


@dataclass(frozen=True)
class _Explanation:
    """The plain texts that the log, the artifact and the banner all show."""

    title: str
    cause: str
    remedy: str
    form_url: str | None = None  # of the rerun deployment's form, filled in
    commands: Sequence[str] = ()  # each does the same as that form

    def as_markdown(self) -> str:
        paragraphs = [f"### {self.title}", escape_markdown(self.cause), "### What to do", escape_markdown(self.remedy)]
        if self.form_url:
            paragraphs.append(f"[Open the rerun form, filled in]({self.form_url})")
        if self.commands:
            paragraphs += ["Or run one of these in a terminal:", *map(command_block, self.commands)]
        return "\n\n".join(paragraphs)


def show_failure(run: "FlowRun", error: BaseException) -> None:
    """Show what the run had done, what ended it, and how to go on. `error` may be that of a signal."""
    advice = RerunAdvice()
    if isinstance(error, FvflowError) and error.result:
        show_summary(error.result)
        advice = error.result.rerun_advice()
    was_stopped = isinstance(error, (StoppedError, *signal_errors()))
    title = "This run was stopped" if was_stopped else "This run failed"
    cause = printable(storable(shorten(worded_for_page(_cause(error)), _MAX_CAUSE_LENGTH)))
    remedy = _remedy(run, error, advice, was_stopped=was_stopped)
    explanation = _with_repair(title, cause, remedy, advice) if advice.dataset else _Explanation(title, cause, remedy)
    level = logging.WARNING if was_stopped else logging.ERROR
    log_line("\n".join([f"{title}. {cause}", explanation.remedy, *explanation.commands]), level, only_here=True)
    Artifact("markdown", "how-to-rerun", only_here=True).publish(explanation.as_markdown(), escape_markdown(cause))
    set_label(_LABEL, json.dumps(asdict(explanation)))


def forget_failure() -> None:
    set_label(_LABEL, "")


def _cause(error: BaseException) -> str:
    if isinstance(error, signal_errors()):  # training adds a note that names its checkpoint
        return str(getattr(error, "__notes__", ["It was cancelled, or got a signal."])[-1])
    return message_of(error)


def _remedy(run: "FlowRun", error: BaseException, advice: RerunAdvice, *, was_stopped: bool) -> str:
    if run.parent_task_run_id:
        return "This is one stage of a job. The page of its parent run says how to go on."
    if advice.text:
        return worded_for_page(advice.text)
    if was_stopped and run.deployment_id:
        return f'Choose "Retry" in the menu at the top right of this run. {_WORK_IS_KEPT}'
    if was_stopped:
        return f"Run the same command again. {_WORK_IS_KEPT}"
    if run.deployment_id:  # Retry alone would repeat a wrong setting, and a gate would fail again
        remedy = (
            'To change the form, choose "Copy to new run" in the menu at the top right of this run. '
            'If you have mended something else, choose "Retry" there.'
        )
    else:
        remedy = "Correct the command or what else was at fault, and run it again."
    return remedy if isinstance(error, RequestError) else f"{remedy} {_WORK_IS_KEPT}"


def _with_repair(title: str, cause: str, remedy: str, advice: RerunAdvice) -> _Explanation:
    settings: dict[str, object] = {"output_dir": advice.dataset}
    if advice.named_shards:
        settings["shard"] = advice.named_shards
    commands = [advice.command]
    url = deployment_url("rerun/rerun")
    if not url:
        return _Explanation(title, cause, remedy, commands=commands)
    commands.append(
        shlex.join(["prefect", "deployment", "run", "rerun/rerun", "-p", f"settings={json.dumps(settings)}"])
    )
    form_url = f"{url}/run?parameters={quote(json.dumps({'settings': settings}), safe='')}"
    return _Explanation(title, cause, remedy, form_url, commands)


def quiet_expected_errors() -> None:
    """Keep Prefect from logging our own messages as tracebacks, and a cancellation as a crash."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith("Crash detected!") and isinstance(sys.exception(), signal_errors()):
        return False
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, FvflowError):
        return True
    if error.__cause__ and not isinstance(error, RequestError):  # the traceback shows what lay behind it
        return True
    record.msg = worded_for_page(str(error))
    record.args = record.exc_info = None
    return record.name == "prefect.task_runs"  # a flow run has logged its error in `show_failure`

"""What every long job does around its own work: it adds up its GPU-hours, and tells --notify how it ended."""

from collections.abc import Callable, Iterator

from fastvideo_core.dataset.activity import Cost
from fastvideo_core.errors import FvflowError
from fastvideo_core.report.costs import CostSummary
from fastvideo_core.summary import Summary
from flows.work.notifications import run_and_notify
from tasks.runtime.accounts import Account, open_account
from tasks.settings import JobSettings
from tasks.ui.page import show_costs
from tasks.ui.runs import watched_runs


def run_job(name: str, settings: JobSettings, work: Callable[[], Summary]) -> Summary:
    """Do a job's work. Its summary, or that of its error, gets the costs as its footer. Any page shows them too."""

    def work_with_costs() -> Summary:
        with open_account(name, settings.job_folder) as account:
            try:
                summary = work()
            except FvflowError as error:
                if error.result:
                    error.result.set_footer(_costs(name, account, settings))
                raise
            finally:
                if watched_runs():
                    show_costs(_costs(name, account, settings))
        summary.set_footer(_costs(name, account, settings))
        return summary

    return run_and_notify(name, settings, work_with_costs)


def _costs(name: str, account: Account, settings: JobSettings) -> CostSummary:
    spent: dict[str, Cost] = {}
    spent_in_all: dict[str, Cost] = {}
    for stage, stage_account in _working_stages(name, account):
        spent[stage] = spent.get(stage, Cost()) + stage_account.spent
        spent_in_all[stage] = spent_in_all.get(stage, Cost()) + stage_account.spent_in_all()
    return CostSummary(spent=spent, spent_in_all=spent_in_all, gpu_hour_price=settings.gpu_hour_price)


def _working_stages(name: str, account: Account) -> Iterator[tuple[str, Account]]:
    """Yield the innermost stages of a job. A job that only runs other jobs is left out."""
    for stage, stage_account in account.stages:
        yield from _working_stages(stage, stage_account)
    if not account.stages or account.spent.worker_hours:
        yield name, account

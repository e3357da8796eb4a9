"""Charges the time for which workers or training ranks are held, busy or not, to the job that holds them."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property

from fastvideo_core.dataset.activity import Cost
from fastvideo_core.errors import FvflowError
from fastvideo_core.executor import Worker, Workers
from fastvideo_core.files.backoff import describe_error, storage_errors
from fastvideo_core.report.costs import read_ledger, write_ledger

log = logging.getLogger("fastvideo_core.costs")

_SAVE_SECONDS = 30  # the most that a killed command leaves uncounted


class Account:
    """The hours of one job. They are added to the ledger in the job's folder, if it has a folder."""

    def __init__(self, folder: str | None) -> None:
        self.spent = Cost()
        self.stages: list[tuple[str, Account]] = []  # the jobs that have run within this one, with their names
        self._folder = folder
        self._unsaved = Cost()

    def spent_in_all(self) -> Cost:
        with suppress(*storage_errors()):
            return self._stored() + self._unsaved
        return self.spent

    def charge(self, cost: Cost) -> None:
        self.spent += cost
        self._unsaved += cost
        if not self._folder:
            return
        try:
            write_ledger(self._folder, self._stored() + self._unsaved)
            self._unsaved = Cost()
        except storage_errors() as error:  # the work goes on, and the next charge saves these hours too
            log.warning("Could not record the hours in %s (%s).", self._folder, describe_error(error))

    def _stored(self) -> Cost:
        """Read the ledger anew, since another command may be adding to it."""
        ledger = read_ledger(self._folder) if self._folder else None
        return ledger or self._spent_before_the_ledger

    @cached_property
    def _spent_before_the_ledger(self) -> Cost:
        """The hours that a dataset or a training run has recorded itself, under Python or an earlier release."""
        from fastvideo_core.report.status import recorded_hours

        with suppress(FvflowError):  # a damaged folder, which the job itself reports
            if self._folder:
                return recorded_hours(self._folder)
        return Cost()


_open_accounts: list[Account] = []


@contextmanager
def open_account(stage: str, folder: str | None) -> Iterator[Account]:
    """Within the block, workers are charged to a new account. Any enclosing account lists it as a stage."""
    account = Account(folder)
    if _open_accounts:
        _open_accounts[-1].stages.append((stage, account))
    _open_accounts.append(account)
    try:
        yield account
    finally:
        _open_accounts.remove(account)


@contextmanager
def charging_for(workers: int, gpus_each: float) -> Iterator[None]:
    """Charge the current job for `workers` for the length of the block."""
    account = _open_accounts[-1] if _open_accounts else Account(folder=None)
    has_ended = threading.Event()
    charged_until = time.monotonic()

    def charge() -> None:
        nonlocal charged_until
        now = time.monotonic()
        cost = Cost.of(workers * (now - charged_until), gpus_each)
        charged_until = now
        account.charge(cost)

    def charge_at_intervals() -> None:
        while not has_ended.wait(_SAVE_SECONDS):
            charge()

    charge()  # begins the ledger, before the work adds to the folder's own record of its hours
    thread = threading.Thread(target=charge_at_intervals, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        charge()


@contextmanager
def charged(starting: AbstractContextManager[Workers[Worker]]) -> Iterator[Workers[Worker]]:
    """Start an executor's workers, and charge the current job for them until the block ends."""
    with starting as workers, charging_for(workers.size, workers.gpus_each):
        yield workers

"""The errors that reach a user as a message rather than a traceback."""

from typing import Any


class FvflowError(Exception):
    """An expected failure. Its message names the cause and the remedy."""

    exit_status = 1

    def __init__(self, message: str, summary: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.summary = summary or {}


class RequestError(FvflowError, ValueError):
    """The request is wrong, so trying again cannot help."""

    exit_status = 2


class WorkError(FvflowError, RuntimeError):
    """The request was sound, but work failed or a gate did not pass."""


class StoppedError(FvflowError):
    """A signal ended the work. Nothing is wrong, and nothing is retried."""

    exit_status = 130

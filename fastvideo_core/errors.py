"""The errors that reach a user as a message rather than a traceback."""

from typing import Any

from fastvideo_core.summary import Summary


class FvflowError(Exception):
    """An expected failure. Its message names the cause and the remedy."""

    exit_status = 1

    def __init__(self, message: str, result: Summary | None = None) -> None:
        super().__init__(message)
        self.result = result  # what the command had done by then

    @property
    def summary(self) -> dict[str, Any]:
        """The fields of `result`, as --json has them."""
        return self.result.as_dict() if self.result else {}


class RequestError(FvflowError, ValueError):
    """The request is wrong, so trying again cannot help."""

    exit_status = 2


class WorkError(FvflowError, RuntimeError):
    """The request was valid, but work failed or a gate did not pass."""


class TrainingMemoryError(WorkError):
    """Training ran out of GPU memory. `smaller_gpu_memory` is the --gpu-memory of a leaner plan, if there is one."""

    def __init__(self, message: str, smaller_gpu_memory: float | None = None) -> None:
        super().__init__(message)
        self.smaller_gpu_memory = smaller_gpu_memory


class StoppedError(FvflowError):
    """A signal ended the work. Nothing is wrong, and nothing is retried."""

    exit_status = 130

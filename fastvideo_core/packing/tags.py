"""What a sample is for and what each token is, with the numbers that Lance's models expect."""

from enum import IntEnum
from typing import Literal

Kind = Literal["understanding", "generation"]
Mode = Literal["causal", "full", "noise"]
Task = Literal["t2v", "identity_reference", "edit", "reference_edit", "maze"]

TASK_TAGS: dict[Task, int] = {"t2v": 0, "identity_reference": 1, "edit": 2, "reference_edit": 3, "maze": 3}


class Modality(IntEnum):
    """What a token is."""

    TEMPLATE = -1
    TEXT = 0
    TARGET = 1
    EDIT_SOURCE = 2
    REFERENCE = 3
    VIT = 4

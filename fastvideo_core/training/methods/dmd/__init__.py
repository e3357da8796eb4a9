"""DMD2: a few-step student that attends to the whole video."""

from fastvideo_core.training.distillation.method import DISTILLATION

METHOD = DISTILLATION

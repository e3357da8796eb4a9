"""DMD2: a few-step student that attends to the whole video."""

from dataclasses import replace

from fastvideo_core.training.distillation.method import DISTILLATION
from fastvideo_core.training.hyperparameters import Hyperparameters

# FastVideo's, for FastWan. Its scripts say guidance 3.5, since their formula counts from the prompt's prediction.
_PUBLISHED = Hyperparameters(learning_rate=2e-6, weight_decay=0.01, guidance_scale=4.5)

METHOD = replace(DISTILLATION, hyperparameters=_PUBLISHED)

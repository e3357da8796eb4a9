"""Self-Forcing: DMD2 for a block-causal student, which samples through its key-value cache in training too."""

from dataclasses import replace

from fastvideo_core.training.distillation.method import DISTILLATION

METHOD = replace(DISTILLATION, causal=True)

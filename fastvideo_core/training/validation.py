"""The earlier path of these names."""

from fastvideo_core.training.monitoring.validation import Validation as Validation

"""The earlier path of these names."""

from fastvideo_core.training.monitoring.tracking import Tracker as Tracker

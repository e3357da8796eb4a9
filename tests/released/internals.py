"""The private names that the tests of the surface cannot do without. When one moves, change only this file."""

from fastvideo_core.evaluation.nightly.environment import this_environment
from fastvideo_core.training.__main__ import settings_from
from flows.nightly_config import NightlyConfig
from flows.settings import NightlySettings


def training_module_settings(arguments):
    """The settings that `python -m fastvideo_core.training` would train with."""
    return settings_from(arguments)


def baseline_key(config, device):
    """The folder below baselines/ that a nightly with this config file would use on a CPU of that name."""
    cases = NightlyConfig.of(NightlySettings(output_dir="/nightly", config=config), "/nightly/runs/1")
    environment = this_environment(each for name in cases.names for each in cases.case(name).settings.items())
    return environment.model_copy(update={"device": device}).key

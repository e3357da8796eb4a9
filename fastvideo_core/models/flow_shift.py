"""A model's scheduler, with another flow shift than the one in its config."""

from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.model import Model
from fastvideo_core.models.modules import load_scheduler


def shifted_scheduler(model: Model, flow_shift: float | None) -> Any:
    """Load diffusers' scheduler. A `flow_shift` replaces its own, also one that follows the video's size."""
    scheduler = load_scheduler(model)
    if flow_shift is None:
        return scheduler
    config = scheduler.config
    has_flow_sigmas = config.get("use_flow_sigmas") and not config.get("use_karras_sigmas")
    name = "flow_shift" if has_flow_sigmas else "shift"  # as the multistep and the Euler schedulers call it
    if name not in config:
        raise RequestError(f"The scheduler of {model.name} has no flow shift. Leave out --flow-shift, and a row's own.")
    return type(scheduler).from_config(dict(config), use_dynamic_shifting=False, **{name: flow_shift})

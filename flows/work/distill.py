"""The work of `fvflow distill`: it encodes prompts, distils a few-step student, and judges it against its teacher.

A causal student is first initialised on rollouts of the teacher.
"""

import json

from fastvideo_core.files.locations import name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.models.families import open_model
from fastvideo_core.summary import StagedSummary
from flows.checks import check_distillation
from flows.distill_settings import DistillSettings
from flows.work.pipeline import run_stages
from tasks.executor import ray_executor


def distill(settings: DistillSettings) -> StagedSummary:
    with ray_executor(settings) as executor:
        model = executor.step("download model", lambda: open_model(settings.model_path, settings.cache))
        settings = executor.step("check distillation", lambda: check_distillation(settings, model))
        if settings.prompts:
            executor.step("write prompts", lambda: _write_prompts(settings))
        return run_stages(settings)


def _write_prompts(settings: DistillSettings) -> None:
    storage = Storage(parent(settings.prompts_file))
    name = name_of(settings.prompts_file)
    content = json.dumps([{"caption": prompt} for prompt in settings.prompts], indent=0).encode()
    is_missing = storage.size(name) is None
    if is_missing or storage.read(name) != content:  # rewriting an unchanged file would make preprocess read it again
        storage.write(name, content)

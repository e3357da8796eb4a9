"""The flow of `fvflow generate`: it generates a video for each prompt and seed on Ray actors."""

from fastvideo_core.evaluation.generation import GenerationSummary, generate_prompts
from flows.flow import flow
from flows.settings import GenerateSettings
from tasks.executor import ray_executor


@flow(name="generate")
def generate(settings: GenerateSettings) -> GenerationSummary:
    """Generate videos from prompts, with any LoRAs. Those that are there already are not made again."""
    with ray_executor(settings) as executor:
        return generate_prompts(settings, executor)

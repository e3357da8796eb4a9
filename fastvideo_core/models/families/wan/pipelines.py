"""The pipeline classes under which Wan models are published, and how FastVideo samples its few-step ones."""

from typing import Any

from fastvideo_core.errors import RequestError
from fastvideo_core.models.model import Model, pipeline_class

_GUIDED = (
    "WanPipeline",
    "WanImageToVideoPipeline",
    "WanVideoToVideoPipeline",
    "WanModularPipeline",
    "WanImage2VideoModularPipeline",
    "Wan22ModularPipeline",
    "Wan22Image2VideoModularPipeline",
)
_DMD = ("WanDMDPipeline", "WanImageToVideoDmdPipeline")
_CAUSAL_DMD = "WanCausalDMDPipeline"
_TRANSFORMER = "WanTransformer3DModel"
_CAUSAL_TRANSFORMER = "CausalWanTransformer3DModel"
_INDEX_FIELDS = ("boundary_ratio", "expand_timesteps")

# FastVideo keeps these in its code (configs/pipelines/wan.py), and not in the models' files.
_DMD_SIGMAS = (1.0, 0.757, 0.522)  # after the shift
_DMD_SHIFT = 8.0
_CAUSAL_TIMESTEPS = (1000.0, 750.0, 500.0, 250.0)  # before the shift
_CAUSAL_SHIFT = 5.0
_CAUSAL_BLOCK_FRAMES = 3
_CAUSAL_WINDOW_FRAMES = 21


def check_pipeline(model: Model) -> str | None:
    """Return the model's pipeline class. Refuse one that we do not implement."""
    name = pipeline_class(model, (*_GUIDED, *_DMD, _CAUSAL_DMD), _INDEX_FIELDS)
    # FastVideo goes by the class in the transformer's own config, whatever the index calls it.
    transformer = model.configs["transformer"].get("_class_name", _TRANSFORMER)
    if transformer != _TRANSFORMER and (transformer, name) != (_CAUSAL_TRANSFORMER, _CAUSAL_DMD):
        raise RequestError(
            f"The transformer of {model.name} is a {transformer}, which fvflow cannot run in this pipeline. "
            f"Use a {_TRANSFORMER}, or a {_CAUSAL_TRANSFORMER} whose model_index.json names {_CAUSAL_DMD}."
        )
    return name


def published_student(model: Model) -> dict[str, Any] | None:
    """Return the fields of a `Student`, if the model's pipeline class is a few-step one."""
    name = check_pipeline(model)
    if name not in (*_DMD, _CAUSAL_DMD):
        return None
    if len(model.transformers) > 1:
        raise RequestError(
            f"{model.name} is a {name} with two experts, and fvflow samples few-step models only with one "
            "transformer. Use such a model, or sample this one with FastVideo."
        )
    if name in _DMD:
        timesteps = [1000 * sigma / (_DMD_SHIFT - (_DMD_SHIFT - 1) * sigma) for sigma in _DMD_SIGMAS]
        return {"timesteps": timesteps, "flow_shift": _DMD_SHIFT}
    config = model.configs["transformer"]
    return {
        "timesteps": _CAUSAL_TIMESTEPS,
        "flow_shift": _CAUSAL_SHIFT,
        "block_frames": config.get("num_frames_per_block", _CAUSAL_BLOCK_FRAMES),
        "window_frames": config.get("sliding_window_num_frames", _CAUSAL_WINDOW_FRAMES),
    }

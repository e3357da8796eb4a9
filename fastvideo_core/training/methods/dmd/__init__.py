"""DMD2: a few-step student learns from the gap between a teacher and a critic of its samples."""

from fastvideo_core.training.hyperparameters import Hyperparameters
from fastvideo_core.training.method import Method

METHOD = Method(
    f"{__name__}.objective:Distillation",
    f"{__name__}.trainer:Distiller",
    {"critic": "trained", "teacher": "frozen"},
    schemas=lambda _: ("text_only", "t2v", "ode_trajectory_text_only", "ode_trajectory"),
    distils=True,
    takes_model_shift=False,
    # FastVideo's, for FastWan. Its scripts say guidance 3.5, since their formula counts from the prompt's prediction.
    hyperparameters=Hyperparameters(learning_rate=2e-6, weight_decay=0.01, guidance_scale=4.5),
)

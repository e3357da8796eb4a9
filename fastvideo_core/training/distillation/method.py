"""The declaration that both methods make."""

from fastvideo_core.training.method import Method

DISTILLATION = Method(
    f"{__package__}.objective:Distillation",
    f"{__package__}.trainer:Distiller",
    {"critic": "trained", "teacher": "frozen"},
    schemas=lambda _: ("text_only", "t2v", "ode_trajectory_text_only", "ode_trajectory"),
    distils=True,
    takes_model_shift=False,
)

"""Builds a training method's trainer without a dataset or a run folder."""

from fastvideo_core.models.families import open_model
from fastvideo_core.training.network import sharding
from tests.support.training import CPU, settings_for


def trainer_of(**options):
    """Return a trainer whose networks all start from the model's weights, with a learning rate of 0."""
    settings = settings_for("unused", "unused", learning_rate=0, **options)
    model = open_model(settings.model_path, settings.cache)
    settings = settings.with_model_defaults(model)
    method = settings.method
    roles = {"": "exported", **method.networks}
    networks = {name: sharding.load(settings, model, "transformer", CPU, role=role) for name, role in roles.items()}
    objective = method.objective_class(settings, model, {})
    return method.trainer_class(settings, networks.pop(""), objective, CPU, others=networks)

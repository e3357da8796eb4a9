"""Finds the files that come with fvflow: the example configs, prefect.yaml, and those for Slurm and KubeRay."""

from pathlib import Path

from fastvideo_core.errors import RequestError


def shipped_folder() -> Path:
    """Return deployments/, which a wheel has within the flows package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    in_wheel = package / "deployments"
    return in_wheel if in_wheel.exists() else package.parent / "deployments"


def check_config_exists(path: Path) -> None:
    """Refuse a missing config, and say where the examples are. Without a checkout, they are hard to find."""
    if not path.exists():
        examples = shipped_folder() / "configs"
        source = examples / path.name if (examples / path.name).is_file() else f"one in {examples}"
        raise RequestError(f"Cannot read the config {path}: No such file. To start from an example, copy {source}.")

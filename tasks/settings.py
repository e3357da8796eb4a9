from pydantic import Field, PositiveInt

from fastvideo_core.settings import Settings


class RaySettings(Settings):
    ray_address: str | None = None
    """A running Ray cluster's host:port, or auto. Default: $RAY_ADDRESS, or else (as with `local`) an embedded Ray."""


class ClusterSettings(RaySettings):
    workers: PositiveInt | None = None
    """How many actors do the work. Default: as many as the GPUs hold, or one for each node without GPUs."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    """The share of a GPU that each actor asks for. Default: 1 if the cluster has GPUs, else 0."""

"""The settings of Ray and its actors, which the flows add to the library's."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, GetJsonSchemaHandler, NonNegativeInt, PositiveInt, field_validator, model_validator

from fastvideo_core.config.settings import Name, Settings
from fastvideo_core.files import limits
from tasks.form import folded, unfolded


class RaySettings(Settings):
    """Which Ray a flow runs on."""

    heading = "Cluster"

    ray_address: Name | None = None
    """A running Ray cluster's host:port, or auto. Default: $RAY_ADDRESS, or else (as with `local`) an embedded Ray."""

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        """Shape each flow's form in Prefect's UI. Every flow's settings inherit this."""
        schema = handler.resolve_ref_schema(handler(core_schema))
        schema.update(folded(schema, cls.main_flags))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _from_a_form(cls, given: Any) -> Any:
        return unfolded(given) if isinstance(given, Mapping) else given


class ClusterSettings(RaySettings):
    """How many actors a flow starts, and with what share of a GPU."""

    heading = "Cluster"

    workers: PositiveInt | None = None
    """How many actors do the work. Default: as many as the GPUs hold, or one for each node without GPUs."""
    gpus_per_worker: float | None = Field(None, ge=0, le=1)
    """The share of a GPU that each actor asks for. Default: 1 if the cluster has GPUs, else 0."""

    @field_validator("gpus_per_worker")
    @classmethod
    def _not_a_sliver(cls, share: float | None) -> float | None:
        if share and share < limits.MIN_GPU_SHARE:
            raise ValueError(f"it must be 0, or at least {limits.MIN_GPU_SHARE}")
        return share


class ShardSettings(ClusterSettings):
    """What the flow that builds shards shows of them."""

    heading = "Cluster"

    previews: NonNegativeInt = 4
    """How many new rows are decoded again for the run's page on a Prefect server."""

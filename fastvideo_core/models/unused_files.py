"""The weight files of a repository that no library loads: variants such as fp16, and second sets of shards."""

from collections.abc import Sequence

from fastvideo_core.models.repositories import Repository
from fastvideo_core.models.weight_headers import first_weight_file, shards_named_by


def unused_weight_files(repository: Repository, component: str, library: str, names: Sequence[str]) -> list[str]:
    """Pick them out of the `names` of one component's files. At most one index is downloaded for that."""
    weight_files = [name for name in names if name.endswith(".safetensors") or ".safetensors.index." in name]
    first = f"{component}/{first_weight_file(library, lambda name: f'{component}/{name}' in names)}"
    if first not in names:  # the component is incomplete, which is refused when it is needed
        return []
    used = {first}
    if first.endswith(".json"):
        shards = shards_named_by(repository.fetch([first]) / first)
        used |= {f"{component}/{shard.name}" for shard in shards}
    return [name for name in weight_files if name not in used]

"""Which small shards an update merges. Their rows are copied, so that takes no model."""

from collections.abc import Iterable

from fastvideo_core.dataset.manifest import Shard

_SMALL_SHARDS_LEFT_ALONE = 10
_MOST_MERGES = 4  # in one run, so that a small update stays short


def shards_to_merge(shards: Iterable[Shard], most_rows: int, most_bytes: float) -> list[list[Shard]]:
    """Group shards that are at most half full, from the smallest.

    One joins only if it is no larger than those before it together, so a row is copied a few times in all.
    """
    small = [each for each in shards if 2 * each.rows <= most_rows and 2 * each.size <= most_bytes]
    if len(small) <= _SMALL_SHARDS_LEFT_ALONE:
        return []
    groups, rows, size, taken = [list[Shard]()], 0, 0, 0
    for number, shard in enumerate(sorted(small, key=lambda each: (each.rows, each.name))):
        if shard.rows > taken and number > max(2, len(small) - _SMALL_SHARDS_LEFT_ALONE + len(groups)):
            break
        if rows + shard.rows > most_rows or size + shard.size > most_bytes:
            groups.append([])
            rows = size = 0
        groups[-1].append(shard)
        rows, size, taken = rows + shard.rows, size + shard.size, taken + shard.rows
    return [sorted(group, key=lambda each: each.name) for group in groups if len(group) > 1][:_MOST_MERGES]

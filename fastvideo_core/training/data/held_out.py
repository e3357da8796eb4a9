"""Which rows a run leaves out of training, to measure their loss. None shows footage that the weights have seen."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Set

from fastvideo_core.dataset.identity import RowIdentity
from fastvideo_core.keys import uniform
from fastvideo_core.training.saving.checkpoint_note import Checkpoint

Place = tuple[int, int]  # the number of a row's dataset, and its position there
Rows = Mapping[Place, RowIdentity]


def choose_held_out(rows: Rows, count: int, seed: int, seen: Set[str], earlier: Checkpoint | None) -> list[Place]:
    """Take whole source videos that are not among the `seen` footage, until they have `count` rows or run out.

    Those that the `earlier` attempt held out come first, so that the run's losses stay comparable.
    """
    if not count:
        return []
    held_before = set(earlier.held_out or ()) if earlier else set()
    rows_before = {key for keys in earlier.rows or () for key in keys.split()} if earlier else set()

    def is_new(place: Place) -> bool:
        return (place[0], rows[place].id) not in held_before and rows[place].content not in rows_before

    videos = _by_source_video(rows, _drawn_order(rows, seed))
    videos.sort(key=lambda video: all(map(is_new, video)))
    most = max(count, len(rows) // 2)
    chosen: list[Place] = []
    for video in videos:
        if len(chosen) >= count:
            break
        if len(chosen) + len(video) <= most and not any(rows[place].is_among(seen) for place in video):
            chosen += video
    return chosen


def left_out_by(record: Checkpoint, rows: Rows) -> list[Place]:
    """Return the rows that an attempt on these very datasets did not train on."""
    if record.held_out is None:  # the first release drew single rows, and did not record them
        count = record.identity["held_out_samples"]
        return _drawn_order(rows, record.identity["seed"])[:count] if count else []
    recorded = [*record.held_out, *record.unscored]
    places = {(place[0], row.id): place for place, row in rows.items()} if recorded else {}
    return [places[each] for each in recorded if each in places]


def _drawn_order(rows: Rows, seed: int) -> list[Place]:
    """Shuffle by id, so that the order of most rows stays when a dataset grows."""
    return sorted(rows, key=lambda place: (uniform(seed, rows[place].id, "held out"), place))


def _by_source_video(rows: Rows, order: list[Place]) -> list[list[Place]]:
    """Group the windows, captions and copies of each video, in the order of each group's first row."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for place, row in rows.items():
        named = [(place[0], row.name)] if row.name else []
        for key in (*row.footage, *named):
            parents[root(key)] = root(row.content)
    videos = defaultdict[Hashable, list[Place]](list)
    for place in order:
        videos[root(rows[place].content)].append(place)
    return list(videos.values())

"""Compares every two sets of videos, and says in a sentence which metrics differ beyond chance."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations

from fastvideo_core.evaluation.scoring.metrics import WON_BY_FREEZING, VideoScores, info_of
from fastvideo_core.evaluation.scoring.summary import Difference, SetComparison
from fastvideo_core.measures.statistics import LEVEL, Estimate, holm
from fastvideo_core.summary import format_count, format_list

Estimator = Callable[[Sequence[VideoScores]], dict[str, Estimate]]

_FEW_GROUPS = 10


def compare_sets(sets: Mapping[str, Sequence[VideoScores]], estimate: Estimator) -> list[SetComparison]:
    """Test every metric of every pair. The chance of any false finding among all those tests is at most `LEVEL`."""
    pairs = list(combinations(sets, 2))
    differences = dict[tuple[str, str], dict[str, Estimate]]()
    shared = {}
    for first, second in pairs:
        subjects = _shared_subjects(sets[first], sets[second])
        shared[first, second] = len(subjects)
        before, after = (
            estimate([video for video in sets[name] if not subjects or video.video.subject in subjects])
            for name in (first, second)
        )
        differences[first, second] = {name: after[name] - before[name] for name in before if name in after}
    p_values = holm({(pair, name): each.p_value for pair in pairs for name, each in differences[pair].items()})
    comparisons = []
    for pair in pairs:
        metrics = {
            name: Difference(
                mean=each.value,
                interval=each.interval,
                p_value=p_values[pair, name],
                differs=p_values[pair, name] < LEVEL,
            )
            for name, each in differences[pair].items()
        }
        groups = max((each.groups for each in differences[pair].values()), default=0)
        finding = _finding(*pair, metrics, groups)
        comparisons.append(
            SetComparison(first=pair[0], second=pair[1], paired_prompts=shared[pair], metrics=metrics, finding=finding)
        )
    return comparisons


def _shared_subjects(first: Sequence[VideoScores], second: Sequence[VideoScores]) -> set[str]:
    """Return the prompts that both sets have, if those cover at least half of each. Only they are then compared."""
    shared = {video.video.subject for video in first} & {video.video.subject for video in second}
    covered = [sum(video.video.subject in shared for video in videos) / len(videos) for videos in (first, second)]
    return shared if min(covered) >= 0.5 else set()


def _finding(first: str, second: str, metrics: Mapping[str, Difference], groups: int) -> str:
    directions = {name: "higher" if each.mean > 0 else "lower" for name, each in metrics.items() if each.differs}
    if not directions:
        finding = f"No metric differs between {first} and {second} beyond chance."
        if groups < _FEW_GROUPS:
            finding += f" With {format_count(groups, 'independent group')} of videos, only a large difference can show."
        return finding
    better = [name for name, direction in directions.items() if info_of(name).better == direction]
    worse = [name for name in directions if info_of(name).better and name not in better]
    clauses = [f"is {word} in {format_list(names)}" for word, names in (("better", better), ("worse", worse)) if names]
    clauses += [f"has {direction} {name}" for name, direction in directions.items() if not info_of(name).better]
    finding = f"Compared with {first}, {second} {'; '.join(clauses)}."
    if len(directions) < len(metrics):
        finding += " The other differences may be chance."
    if "motion" in directions:
        calmer, wins = (second, better) if directions["motion"] == "lower" else (first, worse)
        if doubtful := [name for name in wins if name in WON_BY_FREEZING]:
            finding += f" {calmer} moves less, which by itself improves {format_list(doubtful)}."
    return finding

"""Chooses the best of one transformer's snapshots, and explains the choice.

Steps whose videos freeze or copy training clips are ruled out. Each other step falls short of the best value of each
measure by some amount, and the step with the smallest sum of these shortfalls wins.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from fastvideo_core.evaluation.comparison_summary import GridCell, StepRanking
from fastvideo_core.measures.statistics import LEVEL, Estimate, mean_of
from fastvideo_core.summary import format_count, format_list

Losses = Mapping[int, Sequence[Sequence[float]]]  # by step, row and noise level. Step 0 is the base model
Merits = dict[str, dict[int, Estimate]]  # by measure and step. Higher is better, so the loss and copying are negated

# A shortfall is a share of what training has gained over the base model. If that gain is under these limits, it is a
# share of the limit, so that a measure which hardly changes hardly counts. The loss is relative to the base model's.
_MIN_GAINS = {"loss": 0.05, "likeness": 0.1, "text_alignment": 0.1, "motion": 1, "copying": 1}
_ENOUGH_MOTION = 0.5  # of the expected motion. More is no merit
_TRACE_OF_COPYING = 0.1
_DESCRIPTIONS = {
    "loss": "the held-out loss",
    "likeness": "likeness to the clips",
    "text_alignment": "the prompt",
    "motion": "motion",
    "copying": "copying",
}
_SUPERLATIVES = {
    "loss": "has the lowest loss on {samples}",
    "likeness": "is most like the clips",
    "text_alignment": "fits the prompts best",
}


def _mean_loss(rows: Sequence[Sequence[float]]) -> float:
    mean = fmean(map(fmean, rows))
    return mean if math.isfinite(mean) else math.inf


def step_of_lowest_loss(losses: Losses, steps: Iterable[int]) -> int:
    return min((step for step in sorted(steps) if step), key=lambda step: _mean_loss(losses[step]))


def rank_steps(cells: Sequence[GridCell], losses: Losses) -> StepRanking:
    """Choose among the steps of one grid. Of several strengths, the one nearest to a snapshot's own counts."""
    strength = min((cell.strength for cell in cells), key=lambda strength: abs(strength - 1))
    videos = {step: list[GridCell]() for step in sorted({cell.step for cell in cells})}
    for cell in cells:
        if cell.strength == strength:
            videos[cell.step].append(cell)
    ruled_out = _rule_out(videos, losses)
    candidates = [step for step in videos if step and step not in ruled_out]
    merits = _merits(videos, losses)
    leaders = {name: _leader(merits[name], videos) for name in _SUPERLATIVES if name in merits}
    shortfalls = dict[int, Estimate]()
    if merits.keys() & {"loss", "likeness"}:
        shortfalls = _shortfalls(merits, candidates)
        best = min(reversed(candidates), key=lambda step: shortfalls[step].value)
        basis = list(_explain(best, merits, shortfalls, leaders, len(losses.get(0, ()))))
    else:
        best = candidates[-1]
        basis = [
            f"It is {'the last that is not ruled out' if ruled_out else 'simply the last'}.",
            "That is weak evidence: nothing measured what the steps have learned. For that, train with "
            "--held-out-samples, or compare with a --picture-model.",
        ]
    for reason in dict.fromkeys(ruled_out.values()):
        steps = ", ".join(str(step) for step in sorted(ruled_out) if ruled_out[step] == reason)
        basis.append(f"Ruled out for {reason}: {steps}.")
    return StepRanking(
        best_step=best,
        basis=" ".join(basis),
        warnings=list(_warnings(cells, videos[best], losses)),
        measures={step: _means(videos[step], losses.get(step), shortfalls.get(step)) for step in videos},
        leaders=leaders,
        ruled_out=ruled_out,
    )


def _rule_out(videos: Mapping[int, Sequence[GridCell]], losses: Losses) -> dict[int, str]:
    """Return the reason against each step that must not win. Each rule leaves at least one step."""
    onset = _onset_of_copying(videos)
    rules: dict[str, Callable[[int], int]] = {  # each gives the size of a step's fault
        "a loss that is not finite": lambda step: bool(losses) and math.isinf(_mean_loss(losses[step])),
        "frozen videos": lambda step: _frozen_videos(videos[step]),
        "copying": lambda step: step if step >= onset else 0,  # a model does not forget a clip again
    }
    ruled_out = dict[int, str]()
    for reason, fault_of in rules.items():
        faults = {step: fault_of(step) for step in videos if step and step not in ruled_out}
        ruled_out |= {step: reason for step, fault in faults.items() if fault > min(faults.values())}
    return ruled_out


def _frozen_videos(cells: Sequence[GridCell]) -> int:
    """Count a step's frozen videos, if they are at least half. Fewer may be faithful to the caption of a calm clip."""
    frozen = sum(cell.is_frozen for cell in cells)
    return frozen if 2 * frozen >= len(cells) else 0


def _onset_of_copying(videos: Mapping[int, Sequence[GridCell]]) -> float:
    """Return the first step that copies. A few videos miss rare copies, so a trace in the step before counts too."""
    for before, step in pairwise(videos):
        if any(cell.is_copy for cell in videos[step]):
            has_trace = any(cell.measures.get("copying", 0) >= _TRACE_OF_COPYING for cell in videos[before])
            return before if has_trace else step
    return math.inf


def _merits(videos: Mapping[int, Sequence[GridCell]], losses: Losses) -> Merits:
    """Estimate each measure that was taken. The same rows and prompts serve all steps, so differences are paired."""
    merits = Merits()
    if losses:
        base_loss = _mean_loss(losses[0])
        rows = [("row", row) for row in range(len(losses[0]))]
        finite = [step for step in videos if math.isfinite(_mean_loss(losses[step]))]
        if any(finite) and 0 in finite:
            merits["loss"] = {step: mean_of([-fmean(row) / base_loss for row in losses[step]], rows) for step in finite}
    for step, cells in videos.items():
        by_prompt = {cell.prompt: _merits_of_video(cell) for cell in cells}
        for name in _MIN_GAINS:
            if known := {prompt: values[name] for prompt, values in by_prompt.items() if name in values}:
                merits.setdefault(name, {})[step] = mean_of(list(known.values()), list(known))
    return merits


def _merits_of_video(cell: GridCell) -> dict[str, float]:
    merits = {name: value for name, value in cell.measures.items() if name in ("likeness", "text_alignment")}
    if cell.motion_share is not None:
        merits["motion"] = min(1, cell.motion_share / _ENOUGH_MOTION)
    if "copying" in cell.measures:
        merits["copying"] = -cell.measures["copying"]
    return merits


def _leader(merit: Mapping[int, Estimate], steps: Iterable[int]) -> int:
    return max((step for step in steps if step and step in merit), key=lambda step: merit[step].value)


def _shortfalls(merits: Merits, candidates: Sequence[int]) -> dict[int, Estimate]:
    """Add up how far each candidate is behind the leading candidate of each measure."""
    parts = {step: list[Estimate]() for step in candidates}
    for name, merit in merits.items():
        top = merit[_leader(merit, candidates)]
        gain = max(top.value - merit[0].value, _MIN_GAINS[name])
        for step in candidates:
            parts[step].append((top - merit[step]) * (1 / gain))
    return {step: sum(others, first) for step, (first, *others) in parts.items()}


def _explain(
    best: int, merits: Merits, shortfalls: Mapping[int, Estimate], leaders: Mapping[str, int], rows: int
) -> Iterator[str]:
    yield f"It is chosen by {format_list([text for name, text in _DESCRIPTIONS.items() if name in merits])}."
    samples = format_count(rows, "held-out sample")
    for step in dict.fromkeys(leaders.values()):
        leads = [_SUPERLATIVES[name].format(samples=samples) for name in leaders if leaders[name] == step]
        yield f"{'It' if step == best else f'Step {step}'} {format_list(leads)}."
    gaps = {step: shortfall - shortfalls[best] for step, shortfall in shortfalls.items() if step != best}
    if any(gap.groups < 3 for gap in gaps.values()):
        yield "So few prompts or samples cannot tell a real difference from chance."
    elif tied := [str(step) for step, gap in gaps.items() if gap.p_value >= LEVEL]:
        yield f"Within chance, these steps are as good: {', '.join(tied)}."
    if all(step <= best for merit in merits.values() for step in merit):
        yield "It is the last, so more steps may do better."


def _means(
    cells: Sequence[GridCell], losses: Sequence[Sequence[float]] | None, shortfall: Estimate | None
) -> dict[str, float]:
    means = {"loss": _mean_loss(losses)} if losses and math.isfinite(_mean_loss(losses)) else {}
    for name in _MIN_GAINS:
        if values := [cell.measures[name] for cell in cells if name in cell.measures]:
            means[name] = fmean(values)
    return means | ({"shortfall": shortfall.value} if shortfall else {})


def _warnings(cells: Sequence[GridCell], best_videos: Sequence[GridCell], losses: Losses) -> Iterator[str]:
    best = best_videos[0].step
    if copies := [cell for cell in cells if cell.is_copy]:
        first = min(copies, key=lambda cell: cell.step)
        remedy = "The best step is before that." if first.step > best else "Take an earlier step or a lower strength."
        yield (
            f"From step {first.step}, videos have become copies of training clips: {len(copies)} of them, such as one "
            f"of {first.nearest_clip}. {remedy} With more clips, a run copies later."
        )
    if _frozen_videos(best_videos):
        yield (
            "Every step has frozen videos, so the best is only among those with the fewest. Try a lower strength, "
            "prompts that describe a movement, or clips that move in the dataset."
        )
    if losses and _mean_loss(losses[step_of_lowest_loss(losses, losses)]) >= _mean_loss(losses[0]):
        yield "No snapshot has a lower held-out loss than the base model. Take earlier ones, or lower --learning-rate."

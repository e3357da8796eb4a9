"""Closing summaries for people. With --json, the same values are printed as they are."""

import shlex
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from rich.filesize import decimal

from fastvideo_core.process.meter import spelled_rate

Summary = dict[str, Any]

_FILES_SHOWN = 20


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _left_out(summary: Summary) -> Iterator[str]:
    for reason, count in {**summary["rejections"], "failed": summary["failed"]}.items():
        if count:
            yield f"  {reason}: {count:,}, such as {summary['examples'][reason]}"
            if others := [each["file_name"] for each in summary["left_out"][reason][1:_FILES_SHOWN]]:
                rest = f", and {count - 1 - len(others):,} more" * (count - 1 > len(others))
                yield f"    also {', '.join(others)}{rest}"


def curate(summary: Summary) -> Iterator[str]:
    counts = "{kept:,} kept, {dropped:,} dropped".format(**summary)
    yield f"{_many(summary['clips'], 'clip')} in {_many(summary['videos'], 'video')}: {counts}."
    for reason, count in summary["reasons"].items():
        yield f"  {reason}: {count:,}, such as {summary['examples'][reason]}"
    yield f"Decoded {_many(summary['decoded'], 'video')}, and wrote {_many(summary['captioned'], 'caption')}."
    yield f"Table: {summary['table']}"
    yield f"To see the clips: fvflow report {shlex.quote(summary['output_dir'])}"


def plan(summary: Summary) -> Iterator[str]:
    yield f"{_many(summary['inputs'], 'sample')}: {summary['kept']:,} kept, {summary['rejected']:,} rejected."
    yield from _left_out(summary)
    if summary["provisional"]:
        yield f"{summary['provisional']:,} are kept on their headers alone, and decoding may still reject some."
    if summary["buckets"]:
        yield f"Buckets (width x height x frames): {_counted(summary['buckets'])}"
    yield f"Rows: {summary['reused']:,} reused, {summary['to_write']:,} to write, {summary['removed']:,} to remove."
    yield f"To encode: {_counted(summary['to_encode'])}"
    free = "" if summary["free_bytes"] is None else f", with {decimal(summary['free_bytes'])} free"
    yield f"Space needed: about {decimal(summary['disk_bytes'])}{free}."
    if "hours" in summary:
        yield f"Time in the models: about {summary['hours']:.3g} hours for one worker ({summary['hours_on']})."


def doctor(summary: Summary) -> Iterator[str]:
    for check in summary["checks"]:
        yield f"{'ok' if check['passed'] else 'FAILED':<7}{check['name']}: {check['detail']}"
    for race in summary["races"]:
        yield f"The variants of {race['path']}, at {' x '.join(map(str, race['shape']))} on {race['device']}:"
        for result in race["variants"]:
            chosen = "  chosen" * (result["variant"] == race["chosen"])
            outcome = result["dropped"] or "{speed:5.2f}x, off by {error:.0e}".format(**result)
            yield f"  {result['variant']:<16}{'dropped: ' * bool(result['dropped'])}{outcome}{chosen}"


def calibrate(summary: Summary) -> Iterator[str]:
    encoders = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in summary["seconds"].items() if name != "rollout")
    yield f"On {summary['device']}, over {_many(summary['samples'], 'sample')}, each takes: {encoders}."
    if summary["trials"]:
        yield "solver     steps  calls   error   worst  seconds"
    for trial in summary["trials"]:
        yield "{solver:<10} {steps:>5} {model_calls:>6} {error:>7.4f} {worst_error:>7.4f} {seconds:>8.1f}".format(
            **trial
        )
    if best := summary["recommended"]:
        yield "The cheapest that is as exact as these flags: --solver {solver} --num-inference-steps {steps}".format(
            **best
        )


def preprocess(summary: Summary) -> Iterator[str]:
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("written", "reused", "rejected", "failed"))
    yield f"{_many(summary['inputs'], 'sample')}: {counts}."
    yield from _left_out(summary)
    for name, finding in summary["checked_shards"].items():
        yield f"  {name} is sound." if finding == "sound" else f"  {name} had to be redone: {finding}"
    if summary["merged_shards"]:
        yield f"Merged {summary['merged_shards']:,} small shards."
    yield f"Encoded: {_counted(summary['encoded'])}"
    apart = "".join(
        f", {summary[name]:,} {name.replace('_', ' ')}" for name in ("removed", "validation_rows") if summary[name]
    )
    yield f"Dataset: {summary['output_dir']} ({_many(summary['rows'], 'row')}{apart})"
    if summary["verdicts"]:
        yield f"Every sample that was left out: {summary['verdicts']}"


def _forecast(summary: Summary) -> Iterator[str]:
    if "fill" in summary:
        step = _many(summary["packs"], "pack") + (f", {summary['fill']:.1%} full" if summary["fill"] else "")
    else:
        step = _many(summary["global_batch"], "sample")
    parts = ", ".join(f"{name} {decimal(size)}" for name, size in summary["memory"].items() if size)
    yield "{samples:,} samples in an epoch, of up to {longest_tokens:,} tokens.".format(**summary)
    yield f"{_many(summary['steps'], 'step')}, each of {step}, on {_many(summary['ranks'], 'rank')}."
    yield "Memory plan: {description}. {reason}".format(**summary["plan"])
    if summary["fits"] is False:
        yield f"It does not fit. What would: {'; or '.join(summary['would_fit'])}."
    yield f"Memory on each GPU: about {decimal(summary['memory_bytes'])} ({parts})."
    yield f"Host memory on each node: about {decimal(summary['host_bytes'])}."
    disk, free = summary["disk"], summary["disk_free_bytes"]
    yield (
        f"Storage: up to {decimal(summary['disk_bytes'])}, for {_many(disk['checkpoints'], 'checkpoint')} of "
        f"{decimal(disk['checkpoint'])} and {_many(disk['exports'], 'export')} of {decimal(disk['export'])}"
        + (
            f", and {_many(disk['snapshots'], 'snapshot')} of {decimal(disk['snapshot'])}."
            if disk["snapshots"]
            else "."
        )
        + ("" if free is None else f" The disk has {decimal(free)} free.")
    )


def train(summary: Summary) -> Iterator[str]:
    if "memory" in summary:  # a dry run
        yield from _forecast(summary)
        return
    if summary["resumed_from"]:
        yield f"Resumed from step {summary['resumed_from']:,}."
    if summary["resumed_from"] < summary["steps"]:
        yield "Trained to step {steps:,} at {avg_step_time:.2f} s each; last loss {train_loss:.4f}.".format(**summary)
    yield f"{'A LoRA for each expert' if summary.get('experts') else 'Model'}: {summary['export']}"


def generate(summary: Summary) -> Iterator[str]:
    for each in summary["videos"]:
        yield each["video"] + " (was there already)" * each["reused"]


def compare(summary: Summary) -> Iterator[str]:
    yield f"The best step is {summary['best_step']:,}. {summary['basis']}"
    yield f"Generated {_many(summary['generated'], 'video')}, and reused {summary['reused']:,}."
    yield f"Page: {summary['report']}"
    yield f"To use it: {summary['command']} --output-dir videos --prompt ..."


def init(summary: Summary) -> Iterator[str]:
    bare = f", {summary['without_captions']:,} without a caption" * bool(summary["without_captions"])
    yield f"Found {_many(summary['clips'], 'clip')}{bare}, and {_many(summary['gpus'], 'GPU')}."
    if summary["too_small"]:
        yield f"Left out by min_resolution, as far smaller than the rest: {_many(summary['too_small'], 'clip')}."
    yield "Wrote {config}, for a LoRA of {model_path} at {size}.".format(**summary)
    yield f"Next: fvflow run {shlex.quote(summary['config'])} --dry-run"


def ssim(summary: Summary) -> Iterator[str]:
    for metric, label in (("ssim", "SSIM"), ("ms_ssim", "MS-SSIM")):
        if summary[f"{metric}_mean"] is not None:
            yield f"{label}: " + ", ".join(
                f"{each} {summary[f'{metric}_{each}']:.3f}" for each in ("mean", "min", "max")
            )


def validate(summary: Summary) -> Iterator[str]:
    kinds = Counter((each["origin"], each["size"], each["size_origin"]) for each in summary["videos"])
    for (origin, size, whose), count in kinds.most_common(_FILES_SHOWN):
        yield f"{_many(count, 'video')} of {size}, each from {origin}. The size is {whose}."
    yield from ssim(summary)
    if summary["base_ssim_mean"] is not None:
        yield f"SSIM of the base model on the same cases: mean {summary['base_ssim_mean']:.3f}"
    if summary["min_ssim"] is not None:
        yield f"Gate at {summary['min_ssim']:g}: {'passed' if summary['passed'] else 'FAILED'}."
    yield f"Videos: {summary['output_dir']}"


def _dry_run(summary: Summary) -> Iterator[str]:
    if summary["plan"]:
        yield from plan(summary["plan"])
    yield from _forecast(summary["train"])
    stages = ", ".join(f"{stage} {_hours(hours)}" for stage, hours in summary["stage_hours"].items())
    yield f"In all: {decimal(summary['disk_bytes'])}, and roughly {_hours(summary['hours'])} hours ({stages})."
    yield f"The hours leave out downloads and loading, and go by {summary['hours_basis']}."


def pipeline(summary: Summary) -> Iterator[str]:
    if "dry_run" in summary:
        yield from _dry_run(summary)
        return
    if "curate" in summary or "clips" in summary:
        yield from curate(summary.get("curate", summary))
    yield from preprocess(summary["preprocess"])
    yield from train(summary["train"])
    if "ssim_untrained" in summary:
        yield (
            f"For comparison, the SSIM of the untrained model is {summary['ssim_untrained']:.3f}, of the wrong clip "
            f"{summary['ssim_wrong_clip']:.3f}, of a flat image {summary['ssim_flat']:.3f}, and of the VAE's own "
            f"reconstruction {summary['ssim_reconstruction']:.3f}."
        )
    yield from validate(summary)
    if "compare" in summary:
        yield from compare(summary["compare"])


def judge(summary: Summary) -> Iterator[str]:
    yield f"{'':<30}distance  detail  motion  diversity  passes  seconds"
    for each in summary["scores"].values():
        scores = "{label:<30}{energy_distance:>8.3f}{detail:>8.2f}{motion:>8.2f}{diversity:>11.2f}".format(**each)
        yield scores + "{passes:>8.3g}{seconds:>9.3g}".format(**each)
    for each in summary["criteria"]:
        yield f"{'ok' if each['passed'] else 'FAILED':<7}{each['finding']}"
    yield f"Page: {summary['report']}"


def distill(summary: Summary) -> Iterator[str]:
    stages = {"preprocess": preprocess, "rollouts": preprocess, "ode_init": train, "train": train, "judge": judge}
    for name in filter(summary.get, stages):
        yield f"{name}:"
        lines = list(stages[name](summary[name]))
        yield from (f"  {line}" for line in lines["dry_run" in summary :])  # a dry run has not counted the prompts


def activity(summary: Summary) -> Iterator[str]:
    """Say what a run is doing now, and what it or the last one has cost."""
    if now := summary["activity"]:
        parts = [now["step"] + (f" {now['done']:,}/{now['total']:,}" if now["total"] else "")]
        parts += [spelled_rate(now["per_second"])] if now["per_second"] else []
        parts += [f"{timedelta(seconds=round(now['seconds_left']))} left"] if now["seconds_left"] else []
        yield f"Now: {', '.join(parts)}."
    if "spent" not in summary:
        return
    unit = "gpu_hours" if summary["spent_in_all"]["gpu_hours"] else "worker_hours"
    spent, saved, in_all = (summary[name][unit] for name in ("spent", "saved", "spent_in_all"))
    if in_all:
        label, run = "GPU-hours" if unit == "gpu_hours" else "Worker-hours on CPUs", "this" if now else "the last"
        reuse = f"{_hours(saved)} saved by reuse"
        yield f"{label}: {_hours(spent)} spent by {run} run, {reuse}, {_hours(in_all)} spent in all."


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def _training_status(summary: Summary) -> Iterator[str]:
    loss = "" if summary["train_loss"] is None else f", with a loss of {summary['train_loss']:.4f}"
    yield "{output_dir} is {state}, at step {step:,} of {steps:,}".format(**summary) + f"{loss}."
    for expert, run in summary["experts"].items():
        yield f"  The {expert}-noise expert is {run['state']}, at step {run['step']:,} of {run['steps']:,}."
    yield from activity(summary)
    if summary["export"]:
        yield f"Model: {summary['export']}"
    elif summary["checkpoint_step"] and not summary["experts"]:
        yield f"The newest checkpoint is of step {summary['checkpoint_step']:,}."
    if summary["state"] == "incomplete":
        yield "To go on, repeat its command."


def status(summary: Summary) -> Iterator[str]:
    if summary["kind"] == "training":
        yield from _training_status(summary)
        return
    if summary["kind"] == "curation":
        yield "{output_dir} is {state}: {kept:,} of {clips:,} clips are kept, and {failed:,} failed.".format(**summary)
        yield from activity(summary)
        return
    version = f" (version {summary['version']}, {summary['committed_at']})" if summary["version"] else ""
    yield f"{summary['output_dir']} is {summary['state']}{version}."
    yield from activity(summary)
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("rows", "rejected", "failed"))
    counts += f", {summary['damaged_rows']:,} in damaged shards" * bool(summary["damaged_rows"])
    stored = f"{_many(len(summary['shards']), 'shard')}, {decimal(summary['bytes'])}"
    yield f"{_many(summary['inputs'], 'sample')}: {counts}; {stored}."
    if summary["rejections"]:
        yield f"Rejected: {_counted(summary['rejections'])}; see {summary['verdicts']}"
    for shard in summary["shards"]:
        if shard["state"] != "done":
            yield f"  {shard['name']} is {shard['state']}: {shard['error']}"
    if summary["unfinished"]:
        yield f"A run has begun and not finished; {summary['staged_shards']:,} of its shards are done and kept."
    if summary["state"] == "incomplete":
        yield f"To finish it: fvflow rerun {shlex.quote(summary['output_dir'])}"


def verify(summary: Summary) -> Iterator[str]:
    outcome = "sound" if summary["passed"] else "NOT sound"
    yield f"Checked {_many(summary['rows'], 'row')} in {_many(summary['shards'], 'shard')}: {outcome}."
    yield from (f"  {problem}" for problem in summary["problems"])


def gc(summary: Summary) -> Iterator[str]:
    yield f"Removed {_many(summary['removed_files'], 'file')}, {decimal(summary['removed_bytes'])}."
    if summary["kept_staged"]:
        yield "Staged work was kept for `fvflow rerun`; --force removes it too."


def report(summary: Summary) -> Iterator[str]:
    yield f"Report: {summary['report']} ({decimal(summary['bytes'])})"


def nightly(summary: Summary) -> Iterator[str]:
    outcomes = [check["outcome"] for check in summary["checks"]]
    against = f" against the baseline {summary['baseline']}" if summary["baseline"] else ""
    yield f"Status: {summary['status']}; {outcomes.count('passed')} of {len(outcomes)} checks passed{against}."
    for check in summary["checks"]:
        if check["outcome"] == "regressed":
            yield "  {case} {subject}: {finding}".format(**check)
    for name, (before, after) in summary["differences"].items():
        yield f"Differs from the baseline: {name} {before} -> {after}"
    if summary["accepted"]:
        yield f"This run is now the baseline for {summary['environment']['device']}."
    yield f"Report: {summary['report']}"


def serve(summary: Summary) -> Iterator[str]:
    yield f"Stopped. The runs and settings are kept in {summary['state_dir']}."

"""What a run shows in Prefect's UI. Whatever came from a user goes through `literal`, or into a table's cell."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from prefect.client.schemas import FlowRun

from fastvideo_core.downsample import shortened, spaced
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.evaluation.preview import Preview, generated
from fastvideo_core.files.backoff import describe
from fastvideo_core.regression.evidence import Result
from fastvideo_core.store.manifest import Manifest
from tasks.ui.artifacts import command_block, literal, publish_markdown, publish_table, watched_run

_TABLE_ROWS = 500
_VIDEOS = 4
_NAMED_SHARDS = 20


def show_dataset(manifest: Manifest, summary: dict[str, Any]) -> None:
    shards = sorted(manifest.shards, key=lambda shard: shard.state == "done")
    rows = [
        {"shard": each.name, "state": each.state, "rows": each.rows, "failed": each.failed, "error": each.error}
        for each in shards[:_TABLE_ROWS]
    ]
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("written", "reused", "rejected", "failed"))
    cut = f" The first {_TABLE_ROWS} are listed." if len(shards) > _TABLE_ROWS else ""
    done = len(shards) - len(summary["failed_shards"])
    publish_table("shards", rows, f"{done:,} of {len(shards):,} shards are done. Samples: {counts}.{cut}")
    show_rejections(summary)


def show_rejections(summary: dict[str, Any]) -> None:
    rows = [
        {"reason": reason, "samples": count, "example": summary["examples"][reason]}
        for reason, count in summary["rejections"].items()
    ]
    if rows:
        publish_table("rejections", rows, f"{summary['rejected']:,} of {summary['inputs']:,} samples were rejected.")


def show_previews(key: str, previews: Sequence[Preview], description: str) -> None:
    paragraphs = []
    for preview in previews:
        score = "" if preview.ssim is None else f", SSIM {preview.ssim:.3f}"
        paragraphs += [
            f"**{' beside '.join(preview.labels).capitalize() or 'Video'}**{score}: {literal(preview.file_name)}"
        ]
        paragraphs += [f"![preview]({preview.film.animation()})"] if preview.film else []
        paragraphs += [" ".join(f"![timestep {at:.0f}]({image})" for at, image in preview.strip)]
        paragraphs += [literal(shortened(preview.caption)), preview.note, "---"]
    publish_markdown(key, list(filter(None, paragraphs[:-1])), description)


def show_validation(summary: dict[str, Any]) -> None:
    if not watched_run():
        return
    videos = summary["videos"]
    rows = [
        {"video": number, "caption": video["caption"]}
        | {
            name: round(video[name], 4)
            for name in ("ssim_mean", "ssim_min", "ms_ssim_mean")
            if video.get(name) is not None
        }
        for number, video in enumerate(videos[:_TABLE_ROWS])
    ]
    mean = "No video has a reference." if summary["ssim_mean"] is None else f"Mean SSIM {summary['ssim_mean']:.3f}."
    if summary["min_ssim"] is not None:
        mean += f" The gate at {summary['min_ssim']:g} {'passed' if summary['passed'] else 'did not pass'}."
    publish_table("ssim", rows, mean)
    previews = [generated(video, summary["output_dir"]) for video in spaced(videos, _VIDEOS)]
    show_previews("videos", previews, f"{len(previews)} of {len(videos):,} generated videos.")


def show_nightly(result: Result) -> None:
    checks = [*result.with_outcome("regressed"), *result.with_outcome("warning"), *result.with_outcome("passed")]
    status = f"Status: {literal(result.status)}." + (" Accepted as the baseline." if result.accepted else "")
    publish_table("checks", [check.model_dump() for check in checks[:_TABLE_ROWS]], status)
    if result.differences:
        rows = [{"name": name, "baseline": pair[0], "this run": pair[1]} for name, pair in result.differences.items()]
        publish_table("differences", rows, "The versions and settings that are not the baseline's.")


def show_failure(run: FlowRun, error: Exception) -> None:
    is_expected = isinstance(error, FvflowError)
    summary = error.summary if isinstance(error, FvflowError) else {}
    paragraphs = ["### What went wrong", literal(str(error) if is_expected else describe(error)), "### How to rerun"]
    if isinstance(error, RequestError):
        advice = "Change the parameters or what they name, and start a new run."
    elif "status" in summary:
        advice = "A new nightly starts from scratch. Set `accept` in it to store a baseline."
    elif run.parent_task_run_id:
        advice = "Rerun the parent of this run."
    elif run.deployment_id:
        advice = "Choose **Retry** in this run's menu. Finished work is kept, and only what is missing is done."
    else:
        advice = "Run the same command again. Finished work is kept, and only what is missing is done."
    paragraphs.append(advice)
    if shards := list(summary.get("failed_shards", ())):
        named = {"shard": shards} if len(shards) <= _NAMED_SHARDS else {}
        settings = json.dumps({"output_dir": summary["output_dir"], **named})
        paragraphs += [
            "The rerun deployment redoes just the failed shards:",
            command_block(shlex.join(["prefect", "deployment", "run", "rerun/rerun", "-p", f"settings={settings}"])),
            "So does this, without a worker:",
            command_block(shlex.join(["fvflow", "rerun", summary["output_dir"]])),
        ]
    publish_markdown("how-to-rerun", paragraphs, advice)
    if "failed_shards" not in summary and "rejections" in summary:  # nothing was usable, so there is no dataset
        show_rejections(summary)

"""What a run shows in Prefect's UI. Whatever came from a user goes through `literal`, or into a table's cell."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from prefect.client.schemas import FlowRun

from fastvideo_core.dataset.integrity import last_verification
from fastvideo_core.dataset.manifest import Manifest
from fastvideo_core.dataset.verify import Verification
from fastvideo_core.downsample import shortened, spaced
from fastvideo_core.errors import FvflowError, RequestError
from fastvideo_core.evaluation.nightly.evidence import NightlyResult
from fastvideo_core.files.backoff import describe
from fastvideo_core.files.storage import Storage
from fastvideo_core.sampling.preview import Preview, generated
from fastvideo_core.training.run_folder import RunFolder
from tasks.ui.artifacts import Artifact, command_block, deployment_url, literal, publish_markdown, publish_table
from tasks.ui.runs import warn, watched_runs

_TABLE_ROWS = 500
_VIDEOS = 4
_NAMED_SHARDS = 20


def sample_counts(summary: dict[str, Any]) -> str:
    return ", ".join(f"{summary[name]:,} {name}" for name in ("written", "reused", "rejected", "failed"))


def ssim_sentence(summary: dict[str, Any]) -> str:
    if summary["ssim_mean"] is None:
        return "No video has a reference."
    base = "" if summary["base_ssim_mean"] is None else f", beside the base model's {summary['base_ssim_mean']:.3f}"
    outcome = "passed" if summary["passed"] else "did not pass"
    gate = "" if summary["min_ssim"] is None else f" The gate at {summary['min_ssim']:g} {outcome}."
    return f"Mean SSIM {summary['ssim_mean']:.3f}{base}.{gate}"


def show_dataset(manifest: Manifest, summary: dict[str, Any]) -> None:
    if not watched_runs():
        return
    shards = sorted(manifest.shards, key=lambda shard: shard.state == "done")
    rows = [
        {"shard": each.name, "state": each.state, "rows": each.rows, "failed": each.failed, "error": each.error}
        for each in shards[:_TABLE_ROWS]
    ]
    cut = f" The first {_TABLE_ROWS} are listed." if len(shards) > _TABLE_ROWS else ""
    done = sum(shard.state == "done" for shard in shards)
    counts = f"{done:,} of {len(shards):,} shards are done. Samples: {sample_counts(summary)}."
    verified = last_verification(Storage(summary["output_dir"]), manifest).verification_sentence
    publish_table("shards", rows, f"{counts}{cut} {verified}")
    if checked := summary["checked_shards"]:
        outcomes = dict.fromkeys(summary["failed_shards"], "failed again")
        rows = [
            {"shard": name, "found": found, "now": outcomes.get(name, "left alone" if found == "sound" else "rebuilt")}
            for name, found in checked.items()
        ]
        sound = sum(found == "sound" for found in checked.values())
        about = f"Of the named shards, {sound:,} were sound and {len(rows) - sound:,} failed or damaged."
        publish_table("named shards", rows[:_TABLE_ROWS], about)
    show_rejections(summary)


def show_rejections(summary: dict[str, Any]) -> None:
    rows = [
        {"reason": reason, "samples": count, "example": summary["examples"][reason]}
        for reason, count in summary["rejections"].items()
    ]
    if rows:
        publish_table("rejections", rows, f"{summary['rejected']:,} of {summary['inputs']:,} samples were rejected.")
    paragraphs, counts = list[str](), summary["rejections"] | {"failed": summary["failed"]}
    for reason, files in summary["left_out"].items():
        lines = [f"- {literal(each['file_name'])}: {literal(each['detail'])}" for each in files]
        lines += [f"- and {rest:,} more"] if (rest := counts[reason] - len(files)) else []
        paragraphs += [f"### {literal(reason)}: {counts[reason]:,}", "\n".join(lines)]
    if paragraphs:
        whole = summary.get("verdicts")
        where = f"All are in {literal(whole)}." if whole else "`fvflow plan --verdicts FILE` lists them all."
        publish_markdown("left out", [where, *paragraphs], f"The files without a row, by reason. {where}")


def clip_counts(summary: dict[str, Any]) -> str:
    counts = "{kept:,} of {clips:,} clips from {videos:,} videos are kept.".format(**summary)
    return f"{counts} Table: {literal(summary['table'])}"


def show_curation(summary: dict[str, Any]) -> None:
    rows = [
        {"reason": name, "clips": count, "example": summary["examples"][name]}
        for name, count in summary["reasons"].items()
    ]
    publish_table("clips", [{"reason": "kept", "clips": summary["kept"], "example": ""}, *rows], clip_counts(summary))


def show_warnings(summary: dict[str, Any]) -> None:
    """List those that the run has logged, and those of its summary, which are logged now."""
    for warning in summary.get("warnings", ()):
        warn(warning)
    for run in watched_runs()[:1]:
        if warnings := list(run.warnings):
            lines = [f"- {literal(warning)}" for warning in warnings[:_TABLE_ROWS]]
            about = f"{len(warnings):,} in all. The first: {literal(shortened(warnings[0], 200))}"
            publish_markdown("warnings", ["\n".join(lines)], about, only_here=True)


def show_verification(verification: Verification) -> None:
    rows = [{"shard": name, "cause": cause} for name, cause in verification.causes.items()]
    about = f"{len(rows):,} of {verification.shards:,} shards are damaged."
    if rows:
        publish_table("damaged shards", rows[:_TABLE_ROWS], about)
    lines = "\n".join(f"- {literal(problem)}" for problem in verification.problems[:_TABLE_ROWS])
    outcome = "The dataset is sound." if verification.passed else "The dataset is not sound."
    publish_markdown("verification", [f"{outcome} {about}", lines], f"{outcome} {about}")


class LossCurve:
    """A training run's loss, which is drawn again as the run goes on."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._artifact = folder, Artifact("markdown", "loss") if watched_runs() else None

    def show(self) -> None:
        if self._artifact and "train_loss" in (metrics := self._folder.metrics()):
            from fastvideo_core.report.training import metric_chart  # matplotlib takes a second

            steps, losses = metrics["train_loss"]
            about = f"Loss {losses[-1]:.4f} at step {steps[-1]:,}."
            self._artifact.publish(f"![loss]({metric_chart('Loss', metrics)})\n\n{about}", about)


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
    if not watched_runs():
        return
    videos = summary["videos"]
    rows = [
        {"video": number, "caption": video["caption"]}
        | {
            name: round(video[name], 4)
            for name in ("ssim_mean", "base_ssim_mean", "ssim_min", "ms_ssim_mean")
            if video.get(name) is not None
        }
        for number, video in enumerate(videos[:_TABLE_ROWS])
    ]
    publish_table("ssim", rows, ssim_sentence(summary))
    previews = [generated(video, summary["output_dir"]) for video in spaced(videos, _VIDEOS)]
    show_previews("videos", previews, f"{len(previews)} of {len(videos):,} generated videos.")


def show_generated(summary: dict[str, Any]) -> None:
    if watched_runs():
        videos = [{"video": each["video"], "caption": each["prompt"]} for each in spaced(summary["videos"], _VIDEOS)]
        previews = [generated(video, summary["output_dir"]) for video in videos]
        show_previews("videos", previews, f"{len(previews)} of {len(summary['videos']):,} generated videos.")


def show_nightly(result: NightlyResult) -> None:
    checks = [*result.with_outcome("regressed"), *result.with_outcome("warning"), *result.with_outcome("passed")]
    status = f"Status: {literal(result.status)}." + (" Accepted as the baseline." if result.accepted else "")
    publish_table("checks", [check.model_dump() for check in checks[:_TABLE_ROWS]], status)
    if result.differences:
        rows = [{"name": name, "baseline": pair[0], "this run": pair[1]} for name, pair in result.differences.items()]
        publish_table("differences", rows, "The versions and settings that are not the baseline's.")


def _rerun_link() -> str:
    return f"[rerun]({url})" if (url := deployment_url("rerun/rerun")) else "rerun"


def show_failure(run: FlowRun, error: Exception) -> None:
    is_expected = isinstance(error, FvflowError)
    summary = error.summary if isinstance(error, FvflowError) else {}
    paragraphs = ["### What went wrong", literal(str(error) if is_expected else describe(error)), "### How to rerun"]
    if isinstance(error, RequestError):
        advice = "Change the parameters or what they name, and start a new run."
    elif "causes" in summary:
        advice = "Run the **rerun** deployment on this dataset. It rebuilds only what is damaged or missing."
    elif "status" in summary:
        advice = "A new nightly starts from scratch. Set `accept` in it to store a baseline."
    elif run.parent_task_run_id:
        advice = "Rerun the parent of this run."
    elif run.deployment_id:
        advice = "Choose **Retry** in this run's menu. Finished work is kept, and only what is missing is done."
    else:
        advice = "Run the same command again. Finished work is kept, and only what is missing is done."
    paragraphs.append(advice)
    if (shards := list(summary.get("failed_shards") or summary.get("causes", ()))) or "causes" in summary:
        named = {"shard": shards} if 0 < len(shards) <= _NAMED_SHARDS else {}
        settings = json.dumps({"output_dir": summary["output_dir"], **named})
        listed = f", and as **Shard** {', '.join(shards)}" if named else ""
        paragraphs += [
            f"In the form of the {_rerun_link()} deployment, give {literal(summary['output_dir'])} as "
            f"**Output Dir**{listed}. It redoes just the failed and damaged shards. From a terminal:",
            command_block(shlex.join(["prefect", "deployment", "run", "rerun/rerun", "-p", f"settings={settings}"])),
            "So does this, without a worker:",
            command_block(shlex.join(["fvflow", "rerun", summary["output_dir"]])),
        ]
    publish_markdown("how-to-rerun", paragraphs, advice, only_here=True)
    has_no_dataset = "rejections" in summary and "failed_shards" not in summary  # since nothing was usable
    if has_no_dataset and not any(each.stages for each in watched_runs()[:1]):  # a stage has shown them here already
        show_rejections(summary)

"""What a finished run says of itself, and whether it has failed."""

import shlex
from typing import Any

from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.parts.part import ENCODERS
from fastvideo_core.preprocess import guards
from fastvideo_core.preprocess.jobs import ShardStats
from fastvideo_core.preprocess.plan import Plan
from fastvideo_core.preprocess.statistics import health_warning
from fastvideo_core.store import layout
from fastvideo_core.store.manifest import Manifest


def run_summary(plan: Plan, manifest: Manifest, stats: ShardStats) -> dict[str, Any]:
    counts, statistics, root = manifest.counts, manifest.latent_statistics, plan.recipe.settings.output_dir
    warnings = [guards.task_warning(plan.recipe), guards.trust_warning(plan), statistics and health_warning(statistics)]
    if "stock" in stats.convolutions and plan.recipe.settings.vae_convolutions == "winograd":
        warnings.append("Winograd's convolutions do not suit this VAE or its precision, so stock ones were used.")
    if counts.truncated_captions:
        warnings.append(f"{counts.truncated_captions} captions are longer than 512 tokens and were cut there.")
    return {
        "encoded": {encoder: stats.encoded[encoder] for encoder in ENCODERS},
        "rows": counts.rows,
        "removed": plan.removed,
        "validation_rows": counts.validation_rows,
        "truncated_captions": counts.truncated_captions,
        "shards": len(manifest.shards),
        "failed_shards": {shard.name: shard.error for shard in manifest.shards if shard.state != "done"},
        "model_seconds": {name: round(seconds, 3) for name, seconds in stats.seconds.items()},
        "actor_seconds": {name: round(seconds, 3) for name, seconds in stats.actor_seconds.items()},
        "vae_convolutions": sorted(stats.convolutions),
        "variants": [f"{path}={variant}" for path, variant in sorted(stats.variants)],
        "output_dir": root,
        "version": manifest.version,
        "verdicts": manifest.verdicts and f"{root}/{layout.NOTES}/{manifest.verdicts}",
        "warnings": [warning for warning in warnings if warning],
    }


def check_outcome(summary: dict[str, Any], max_failed: int) -> None:
    failed, shards, root = summary["failed"], summary["failed_shards"], shlex.quote(summary["output_dir"])
    if failed > max_failed or layout.VALIDATION_SHARD in shards:
        what = f"{failed} samples failed" if failed else "The validation shard failed"
        cause = summary["examples"].get("failed") or shards[layout.VALIDATION_SHARD]
        raise WorkError(f"{what} ({cause}). Everything else is saved. To try again: fvflow rerun {root}", summary)
    if not summary["rows"]:
        example = next(iter(summary["examples"].values()))
        raise RequestError(f"Nothing in the input turned out to be usable. For example, {example}", summary)

"""Gathers the values for the report's section on `fvflow evaluate`."""

from typing import Any

from fastvideo_core.evaluation.output_folders import EVALUATION_FILE, EVALUATION_STORE
from fastvideo_core.evaluation.scoring.metrics import info_of
from fastvideo_core.evaluation.scoring.summary import EvaluationSummary, ExtremeVideo
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import data_uri
from fastvideo_core.report.settings import ReportSettings


def evaluation_section(location: str, _: ReportSettings) -> dict[str, Any]:
    summary = EvaluationSummary.model_validate_json(Storage(location).read(EVALUATION_FILE))

    def shown(label: str, example: ExtremeVideo) -> dict[str, Any]:
        """Look in this folder's store first, since the folder may have moved."""
        for store in (Storage(join(location, EVALUATION_STORE, "features")), Storage(summary.features)):
            if store.size(example.preview):
                return dict(example, label=label, preview=data_uri("video/mp4", store.read(example.preview)))
        return dict(example, label=label, preview=None)

    galleries = []
    for name in summary.metric_names:
        info = info_of(name)
        examples = []
        for each in (each for each in summary.sets if name in each.lowest):
            ends = {"highest": each.highest[name], "lowest": each.lowest[name]}
            if info.better == "higher":
                ends = {"best": each.highest[name], "worst": each.lowest[name]}
            elif info.better == "lower":
                ends = {"best": each.lowest[name], "worst": each.highest[name]}
            examples += [shown(f"{each.name}: {word}", example) for word, example in ends.items()]
        galleries.append({"name": name, "meaning": info.meaning, "examples": examples})
    return {"summary": summary, "galleries": galleries}

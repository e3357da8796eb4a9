"""What the report says about a student and its teacher."""

import json
from typing import Any

from fastvideo_core.downsample import spaced
from fastvideo_core.evaluation.output_folders import JUDGEMENT, JUDGEMENT_STORE
from fastvideo_core.files.locations import join, name_of, parent
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.report.settings import ReportSettings

_SEEDS = 2  # of each prompt, so that a lack of diversity shows


def judgement_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    found: dict[str, Any] = json.loads(storage.read(JUDGEMENT))

    def preview(video: str) -> str | None:
        """The folder may have been moved since, or the store may lie outside it."""
        for store in (Storage(join(location, JUDGEMENT_STORE)), Storage(parent(video))):
            if store.size(name_of(video)):
                return PreviewVideo.from_mp4(store.read(name_of(video))).video()
        return None

    rows = [
        {
            "prompt": found["prompts"][at],
            "seeds": [
                {name: preview(each["videos"][at][seed]) for name, each in found["scores"].items()}
                for seed in range(_SEEDS)
            ],
        }
        for at in spaced(range(len(found["prompts"])), -(-settings.previews // _SEEDS))
    ]
    return found | {"rows": rows, "metrics": list(found["scores"]["student"].get("metrics", {}))}

"""What the report says about a student and its teacher."""

import json
from typing import Any

from fastvideo_core.downsample import spaced
from fastvideo_core.evaluation.validation_folder import JUDGEMENT
from fastvideo_core.files.locations import name_of
from fastvideo_core.files.storage import Storage
from fastvideo_core.media.encoding import PreviewVideo
from fastvideo_core.report.settings import ReportSettings

VIDEOS = "samples"

_SEEDS = 2  # of each prompt, so that a lack of diversity shows


def judgement_section(location: str, settings: ReportSettings) -> dict[str, Any]:
    storage = Storage(location)
    found: dict[str, Any] = json.loads(storage.read(JUDGEMENT))

    def preview(video: str) -> str | None:
        name = f"{VIDEOS}/{name_of(video)}"
        return PreviewVideo.from_mp4(storage.read(name)).video() if storage.size(name) else None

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
    return found | {"rows": rows}

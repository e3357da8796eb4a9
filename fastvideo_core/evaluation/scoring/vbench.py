"""Hands videos to VBench's own tool, and reads its scores back. Nothing here computes a VBench score.

The tool looks for PROMPT-N.mp4, with N from 0, in a folder that holds nothing else. It writes NAME_eval_results.json,
which maps each dimension to its score and a list of each video's result. The names and this format follow VBench's
source at commit 45e79ec.
"""

import json
import math
import re
import shlex
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import PurePosixPath

from fastvideo_core.errors import RequestError
from fastvideo_core.evaluation.scoring.video_sets import Video, VideoSet
from fastvideo_core.files.cache import Cache
from fastvideo_core.files.fetch import concurrently, read_bytes
from fastvideo_core.files.locations import join
from fastvideo_core.files.storage import Storage
from fastvideo_core.inputs.entry import suffix_of
from fastvideo_core.keys import key_of

_RESULTS_SUFFIX = "_eval_results.json"
_MAX_PROMPT_BYTES = 240  # a file's name has at most 255. VBench's longest prompt has 210
# The dimensions that VBench supports for any prompts.
_DIMENSIONS = (
    "subject_consistency background_consistency motion_smoothness dynamic_degree aesthetic_quality imaging_quality"
)


def with_prompts_from_names(videos: VideoSet) -> VideoSet:
    """Read the prompt of each uncaptioned video from its name, as VBench does."""

    def captioned(video: Video) -> Video:
        return replace(video, caption=video.caption or re.sub(r"-\d+$", "", PurePosixPath(video.name).stem))

    return replace(videos, videos=list(map(captioned, videos.videos)))


def check_can_write(videos: VideoSet) -> None:
    for video in videos.videos:
        if not video.is_whole_file or suffix_of(video.name) != ".mp4":
            raise RequestError(
                f"--vbench needs whole mp4 files, and {video.name} of {videos.name} is not one. Convert the videos "
                "to such files, or leave out --vbench."
            )


class VBenchFolder:
    """One set's files for VBench. The folder's name has a hash of the videos, so scores of others are never read."""

    def __init__(self, output_dir: str, videos: VideoSet) -> None:
        self._set = videos
        self._storage = Storage(join(output_dir, "vbench"))
        self._prefix = re.sub(r"[^\w.]+", "-", videos.name).strip("-.") + "-"
        self._name = self._prefix + key_of(sorted((video.key, video.caption) for video in videos.videos))[:8]

    @cached_property
    def _files(self) -> dict[str, Video]:
        counts = Counter[str]()
        files = {}
        for video in self._set.videos:
            stem = _file_stem(video.caption)
            files[f"{stem}-{counts[stem]}.mp4"] = video
            counts[stem] += 1
        return files

    def write(self, cache: Cache) -> None:
        """Copy the videos that are not there yet, and list their whole prompts, which a name cannot always hold."""

        def copy(name: str) -> None:
            self._storage.write(f"{self._name}/{name}", read_bytes(self._files[name].clip.file, cache))

        concurrently(copy, sorted(self._files.keys() - set(self._storage.children(self._name))))
        prompts = {name: video.caption for name, video in self._files.items()}
        self._storage.write(f"{self._name}-prompts.json", json.dumps(prompts, indent=2).encode())

    def command(self) -> str:
        folder = join(self._storage.root, self._name)
        paths = [
            "--videos_path",
            folder,
            "--prompt_file",
            f"{folder}-prompts.json",
            "--output_path",
            f"{folder}-scores",
        ]
        return shlex.join(["vbench", "evaluate", "--mode", "custom_input", "--dimension", _DIMENSIONS, *paths])

    def scores(self) -> dict[str, float]:
        """Read every result in the folder of scores. Names hold the time, so a dimension's newest score counts."""
        folder = f"{self._name}-scores"
        scores = dict[str, float]()
        for name in self._storage.children(folder):
            if name.endswith(_RESULTS_SUFFIX):
                scores |= self._read_results(f"{folder}/{name}")
        return scores

    def has_outdated_scores(self) -> bool:
        pattern = re.compile(re.escape(self._prefix) + r"[0-9a-f]{8}-scores")
        return any(pattern.fullmatch(name) and name != f"{self._name}-scores" for name in self._storage.children())

    def _read_results(self, file: str) -> dict[str, float]:
        location = join(self._storage.root, file)
        try:
            results = json.loads(self._storage.read(file))
            scores = {dimension: float(result[0]) for dimension, result in results.items()}
            paths = [PurePosixPath(video["video_path"]) for result in results.values() for video in result[1]]
        except (ValueError, TypeError, LookupError, AttributeError):
            raise RequestError(f"{location} is not a result of VBench's. Remove it, or run VBench again.") from None
        other_folders = set(self._storage.children()) - {self._name}
        for path in paths:
            if path.name not in self._files or path.parent.name in other_folders:
                raise RequestError(
                    f"{location} scores {path}, which is not a video of {self._name}. Move the file to the "
                    "scores of its own videos."
                )
        return {dimension: score for dimension, score in scores.items() if math.isfinite(score)}


def _file_stem(prompt: str) -> str:
    """Return the prompt itself if a file's name can hold it, and otherwise its beginning and a hash."""
    stem = re.sub(r"^\.|[/\x00-\x1f]", " ", prompt)
    if stem == prompt and len(prompt.encode(errors="replace")) <= _MAX_PROMPT_BYTES:
        return prompt
    beginning = stem.encode(errors="replace")[: _MAX_PROMPT_BYTES - 10].decode(errors="ignore")
    return f"{beginning.strip()} {key_of(prompt)[:8]}"

"""Measures `fvflow evaluate` on real footage with small real models: `python -m benchmarks.evaluation [PART]...`.

It needs the folders that benchmarks/curation.py describes, and fails if a target is missed. Times are CPU times.
"""

import json
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from scipy.stats import spearmanr

from benchmarks.curation import timed
from fastvideo_core import EvaluationSettings, EvaluationSummary, evaluate_videos
from fastvideo_core.evaluation.scoring.results import results_of
from fastvideo_core.evaluation.scoring.video_sets import VideoSet, read_input_set
from fastvideo_core.measures.features import EMBEDDED_FRAMES, FeatureStore
from fastvideo_core.media.encoding import encode_mp4

MODELS = {"picture_model": "facebook/dinov2-small", "text_model": "google/siglip-base-patch16-224"}
STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
FRAMES = 16
USUAL_VIDEOS = 16
EVALUATE_SCRIPT = (
    "import json, sys; from benchmarks.measure import peak_mb; from fastvideo_core import evaluate_videos;"
    "summary = evaluate_videos(json.loads(sys.argv[1])); print(summary.decoded, peak_mb())"
)


class Shot(NamedTuple):
    file: str
    start: int  # at least 32 frames follow without a cut
    caption: str  # written by a model


SINTEL = "sintel-30s.mp4"
PRESSES = [
    Shot("yYcK4nANZz4-Scene-027.mp4", 10, "a hydraulic press crushes colourful clay"),
    Shot("yYcK4nANZz4-Scene-030.mp4", 10, "a hydraulic press crushes colourful candies"),
    Shot("yYcK4nANZz4-Scene-034.mp4", 10, "a hydraulic press crushes a pile of Oreo cookies"),
]
MOVING = [
    Shot(SINTEL, 30, "snowy mountains in grey fog"),
    Shot(SINTEL, 245, "an old man with a grey beard talks in a dark hut"),
    Shot(SINTEL, 400, "a dark medieval alley between old houses"),
    Shot(SINTEL, 575, "a small dragon flies around a stone statue at sunset"),
    Shot(SINTEL, 100, "a masked traveller with a spear walks through the snow"),
    Shot(SINTEL, 290, "the face of a girl with red hair in the dark"),
    Shot(SINTEL, 526, "the rooftops of a city at sunset"),
    Shot(SINTEL, 482, "a girl looks up in surprise among falling leaves"),
    Shot(SINTEL, 634, "a girl with her back to us watches a dragon in an orange sky"),
    *PRESSES,
]
STILL = [
    Shot("testvideo.mp4", 80, "a red leaf on a rock"),
    Shot("testvideo.mp4", 260, "a deer in a forest"),
    Shot("testvideo.mp4", 440, "a dry leaf on a boulder in autumn"),
    Shot("testvideo.mp4", 600, "a rusty metal grate"),
]
Frames = np.ndarray  # RGB [T, H, W, 3]


def path_of(name: str) -> Path:
    folders = (Path(os.environ[variable]) for variable in ("FVFLOW_TEST_FOOTAGE", "FVFLOW_TEST_CLIPS"))
    return next(path for folder in folders for path in folder.rglob(name))


def decoded(path: Path, **size: int) -> Iterator[Frames]:
    with av.open(path) as container:
        yield from (frame.to_ndarray(format="rgb24", **size) for frame in container.decode(video=0))


@cache
def small_frames(name: str) -> Frames:
    return np.stack(list(decoded(path_of(name), width=426, height=240)))


def clip(shot: Shot, offset: int = 0) -> Frames:
    return small_frames(shot.file)[shot.start + offset :][:FRAMES]


def write_set(folder: Path, videos: Sequence[Frames], captions: Sequence[str] = ()) -> str:
    folder.mkdir(parents=True)
    for number, frames in enumerate(videos):
        (folder / f"{number:03}.mp4").write_bytes(encode_mp4(frames, 16, crf=18, preset="veryfast"))
    for number, caption in enumerate(captions):
        (folder / f"{number:03}.txt").write_text(caption)
    return str(folder)


def settings_for(root: Path, videos: object, models: Sequence[str] = tuple(MODELS), **options: object) -> dict:
    chosen = {name: MODELS[name] if name in models else None for name in MODELS}
    return {"videos": videos, "output_dir": str(root / "out")} | chosen | options


def frozen(frames: Frames, strength: float) -> Frames:
    """Stop the video early, and hold its last frame."""
    return frames[np.minimum(np.arange(FRAMES), round((1 - strength) * (FRAMES - 1)))]


def shuffled(frames: Frames, strength: float) -> Frames:
    """Swap more and more pairs of neighbouring frames."""
    order = np.arange(FRAMES)
    for first in (1, 9, 5, 13)[: round(4 * strength)]:
        order[[first, first + 1]] = first + 1, first
    return frames[order]


def flickering(frames: Frames, strength: float) -> Frames:
    gains = 1 + 0.1 * strength * np.random.default_rng(0).normal(size=(FRAMES, 1, 1, 1))
    return (frames * gains.astype(np.float32)).clip(0, 255).astype(np.uint8)


def blurred(frames: Frames, strength: float) -> Frames:
    return np.stack([cv2.GaussianBlur(frame, (0, 0), 6 * strength) for frame in frames]) if strength else frames


def cropped(frames: Frames) -> Frames:
    return np.ascontiguousarray(frames[:, 12:-12, 20:-20])


def replaced(originals: Sequence, others: Sequence, share: float) -> list:
    """Replace this share of the videos of a set, or of the frames of a video, by the others."""
    count = round(share * len(originals))
    return [*others[:count], *originals[count:]]


class Damage(NamedTuple):
    metric: str
    description: str
    sign: int  # whether the metric should rise or fall
    videos: Callable[[float], Sequence[Frames]]
    captions: Callable[[float], Sequence[str]] = lambda strength: ()
    references: Sequence[Frames] = ()
    models: Sequence[str] = ("picture_model",)


def damages() -> Iterator[Damage]:
    clips = [clip(shot) for shot in MOVING]
    later = [clip(shot, FRAMES) for shot in MOVING]
    captions = [shot.caption for shot in MOVING]
    other_subjects = clips[5:] + clips[:5]
    presses = [clip(shot, offset) for offset in (64, 80) for shot in PRESSES]
    one_subject = [clip(PRESSES[1], 8 * number) for number in range(len(clips))]

    def each(damage: Callable[[Frames, float], Frames]) -> Callable[[float], list[Frames]]:
        return lambda strength: [damage(frames, strength) for frames in clips]

    def spliced(videos: Sequence[Frames], others: Sequence[Frames], share: float) -> list[Frames]:
        return [np.stack(replaced(video, other, share)) for video, other in zip(videos, others, strict=False)]

    yield Damage("motion", "frozen", -1, each(frozen), models=())
    yield Damage("smoothness", "frames swapped", -1, each(shuffled), models=())
    yield Damage("flicker", "flickering", 1, each(flickering), models=())
    yield Damage("subject_consistency", "another subject", -1, lambda share: spliced(clips, other_subjects, share / 2))
    yield Damage(
        "text_alignment",
        "captions swapped",
        -1,
        lambda _: clips,
        lambda share: replaced(captions, captions[5:] + captions[:5], share),
        models=("text_model",),
    )
    yield Damage("diversity", "clips of one subject", -1, lambda share: replaced(clips, one_subject, share))
    yield Damage("likeness", "another subject", -1, lambda share: spliced(presses, clips, share), references=clips[-3:])
    yield Damage("distribution_distance", "blurred", 1, each(blurred), lambda _: captions, references=later)
    copies = list(map(cropped, clips[::2]))
    yield Damage(
        "copying", "cropped copies", 1, lambda share: replaced(clips[1::2], copies, share), references=clips[::2]
    )


def damage(root: Path) -> bool:
    """Correlate each metric with five strengths of the damage that it is for."""
    passed = True
    for case in damages():
        folder = root / case.metric
        sets = [write_set(folder / f"{each:.2f}", case.videos(each), case.captions(each)) for each in STRENGTHS]
        references = [write_set(folder / "references", case.references, case.captions(0))] if case.references else []
        summary = evaluate_videos(settings_for(root, sets, case.models, reference=references))
        means = [each.metrics[case.metric].mean for each in summary.sets]
        correlation = case.sign * spearmanr(STRENGTHS, means).statistic
        passed &= correlation >= 0.9
        print(f"{case.metric}, {case.description}: rank correlation {correlation:.2f}; {np.round(means, 3).tolist()}")
        if case.metric == "flicker":
            print(f"  motion meanwhile: {[round(each.metrics['motion'].mean, 1) for each in summary.sets]}")
    return passed


def halves(root: Path, trials: int = 200) -> bool:
    """Split one set at random, and count how often any of the nine metrics is called different."""
    shots = MOVING + STILL
    offsets = (0, 8, 16)
    clips = [clip(shot, offset) for shot in shots for offset in offsets]
    folder = write_set(root / "clips", clips, [shot.caption for shot in shots for _ in offsets])
    references = write_set(root / "references", [clip(shot, offset) for offset in (64, 80) for shot in PRESSES])
    settings = EvaluationSettings.parse(settings_for(root, folder, reference=references))
    summary = evaluate_videos(settings)
    assert len(summary.metrics) == 9
    store = FeatureStore.open(summary.features, settings, settings.cache)
    videos = read_input_set("clips", [folder], settings).videos
    reference_set = read_input_set("references", [references], settings)
    random = np.random.default_rng(0)
    shot_of_video = np.arange(len(videos)) // len(offsets)
    splits = {
        "by shot": lambda: random.permutation(len(shots))[shot_of_video] % 2,
        "by clip": lambda: random.permutation(len(videos)) % 2,
    }
    passed = True
    for name, split in splits.items():
        findings = 0
        for _ in range(trials):
            sides = split()
            sets = [VideoSet(str(side), [videos[at] for at in np.flatnonzero(sides == side)], {}) for side in (0, 1)]
            (comparison,) = results_of(sets, reference_set, store, ()).differences
            findings += any(each.differs for each in comparison.metrics.values())
        passed &= findings <= 0.05 * trials
        print(f"{len(videos)} clips of {len(shots)} shots, halved {name}: {findings} of {trials} called different")
    return passed


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def decode_and_forward(folder: Path) -> None:
    """Do only what no tool could avoid: load the models, decode to RGB, and run the forward passes."""
    import torch
    from transformers import AutoModel

    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    picture_model, text_model = (AutoModel.from_pretrained(name).to(dtype) for name in MODELS.values())
    pixels = torch.randn(EMBEDDED_FRAMES, 3, 224, 224, dtype=dtype)
    paths = list(folder.glob("*.mp4"))
    with torch.inference_mode():
        for path in paths:
            for _ in decoded(path):
                pass
            picture_model(pixel_values=pixels)
            text_model.get_image_features(pixel_values=pixels)
        text_model.get_text_features(input_ids=torch.zeros(len(paths), 64, dtype=torch.long))


def speed(root: Path) -> bool:
    """Time a whole evaluation of videos of Wan's usual size, with its page, against the bare work. Imports are done."""
    videos = []
    for name, count in ((SINTEL, 7), *((shot.file, 3) for shot in PRESSES)):
        frames = np.stack(list(islice(decoded(path_of(name), width=832, height=480), 81 + 16 * count)))
        videos += [frames[16 * number :][:81] for number in range(count)]
    folder = write_set(root / "videos", videos, [f"video number {number}" for number in range(len(videos))])
    evaluate_videos(settings_for(root / "warm-up", f"{folder}/000.mp4"))
    settings = settings_for(root, folder, reference=folder)
    summaries = list[EvaluationSummary]()
    seconds = []
    for work in (lambda: decode_and_forward(Path(folder)), *[lambda: summaries.append(evaluate_videos(settings))] * 2):
        started = cpu_seconds()
        work()
        seconds.append(cpu_seconds() - started)
    bare, first, rerun = seconds
    print(f"{len(videos)} videos of 832x480x81: {first:.1f} s, {first / bare:.2f}x the bare work ({bare:.1f} s)")
    print(f"  a rerun: {rerun:.1f} s, {summaries[1].decoded} decoded")
    return first <= 1.3 * bare and summaries[1].decoded == 0


def scale(root: Path) -> bool:
    """Compare the time and the peak memory of a whole process, at the usual number of videos and at ten times that.

    The text model is left out. Its cost is the same for each video, and would only hide anything that grows faster.
    """
    sintel = small_frames(SINTEL)
    results = []
    for count in (USUAL_VIDEOS, 10 * USUAL_VIDEOS):
        videos = [sintel[30 + 4 * number :][:FRAMES] for number in range(count)]
        folder = write_set(root / f"{count}/videos", videos)
        settings = settings_for(root / str(count), folder, ["picture_model"], reference=folder)
        _, seconds, output = timed("-c", EVALUATE_SCRIPT, json.dumps(settings))
        _, rerun_seconds, _ = timed("-c", EVALUATE_SCRIPT, json.dumps(settings))
        peak = float(output.split()[-1])
        results.append(np.array([seconds, rerun_seconds, peak]))
        print(f"{count} videos, and as many references: {seconds:.0f} s, {peak:.0f} MB; a rerun {rerun_seconds:.1f} s")
    return bool((results[1] <= 10 * results[0]).all())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (damage, halves, speed, scale)}
    if not {"FVFLOW_TEST_FOOTAGE", "FVFLOW_TEST_CLIPS"} <= os.environ.keys():
        print("evaluation: skipped, since FVFLOW_TEST_FOOTAGE or FVFLOW_TEST_CLIPS is not set")
        sys.exit()
    missed = []
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FVFLOW_CACHE_DIR"] = f"{scratch}/cache"
            if not parts[name](Path(scratch)):
                missed.append(name)
    sys.exit(f"Missed the targets of: {', '.join(missed)}" if missed else None)

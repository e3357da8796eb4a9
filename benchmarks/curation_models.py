"""Measures what curation sees in real footage: `python -m benchmarks.curation_models [PART]...`.

The parts are copies, pictures, phrases and captions. Each prints its precision and recall, and fails below its target.
FVFLOW_TEST_FOOTAGE and FVFLOW_TEST_CLIPS are as for `benchmarks.curation`. All labels are model-labelled. The defaults
were chosen on the TUNING shots, which `--tuning` measures. The figures to quote are those of the HELD_OUT shots.
"""

import argparse
import json
import os
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image, ImageOps

from fastvideo_core.measures.settings import PICTURE_MODEL, TEXT_MODEL
from tests.support.footage import curate, film, rows_of

SINTEL = "sintel-30s.mp4"
STILLS = "testvideo.mp4"
CLAY, CANDIES, COOKIES = (f"yYcK4nANZz4-Scene-{number}.mp4" for number in ("027", "030", "034"))
SINTEL_PICTURE = (0, 58, 854, 422)  # between the black bars


class Models(NamedTuple):
    pictures: str
    texts: str


SMALL_MODELS = Models("facebook/dinov2-small", "google/siglip-base-patch16-224")


class Shot(NamedTuple):
    """Frames of a video. `moments` are (first, stop): the same scene at times that do not overlap."""

    name: str
    file: str
    moments: list[tuple[int, int]]
    caption: str = ""  # a shot without one is used only for copies


class Query(NamedTuple):
    """A phrase, or pictures as (file, frame). It should select the shots of `right`, and may those of `unclear`."""

    wanted: str | list[tuple[str, int]]
    right: tuple[str, ...] = ()
    unclear: tuple[str, ...] = ()


class Cases(NamedTuple):
    shots: list[Shot]
    queries: list[Query]


# No example picture is a frame of a clip that it is compared with. The press's captions are those of its dataset.
TUNING = Cases(
    [
        Shot("mountains", SINTEL, [(16, 42), (42, 68)], "The camera flies over snowy mountains in thick fog."),
        Shot("old man", SINTEL, [(246, 284)], "An old man with a grey beard and a headdress speaks in a dark hut."),
        Shot("alley", SINTEL, [(400, 428), (428, 456)], "A narrow, run-down alley between old houses."),
        Shot("woman in ruins", SINTEL, [(488, 522)], "A girl with red hair looks up, then down, among rubble."),
        Shot("dragons", SINTEL, [(574, 608)], "A dragon swoops through a golden sky and snatches its prey."),
        Shot("leaf", STILLS, [(100, 101)], "A dry autumn leaf lies on a stone."),
        Shot("roof", STILLS, [(620, 621)], "Close-up of rusty metal slats."),
        Shot(
            "clay",
            CLAY,
            [(0, 38), (38, 76), (76, 114)],
            "A large metal cylinder is seen compressing colorful clay into a compact shape, demonstrating the power of "
            "a hydraulic press.",
        ),
        Shot("clay photo", CLAY, [(5, 6), (20, 21), (60, 61), (90, 91)]),
    ],
    [
        Query([(COOKIES, 10), (COOKIES, 100)], ("clay",)),
        Query([(SINTEL, 300), (SINTEL, 616), (SINTEL, 700)], ("woman in ruins",)),
        Query([(SINTEL, 70)], ("mountains",)),
        Query([(SINTEL, 461)], ("alley",)),
        Query([(SINTEL, 686)], ("dragons",)),
        Query([(STILLS, 460)], ("leaf",)),
        Query([(STILLS, 280)]),
        Query("mountains", ("mountains",)),
        Query("snow", ("mountains",)),
        Query("a man with a beard", ("old man",)),
        Query("a person", ("old man", "woman in ruins"), ("alley",)),
        Query("a girl with red hair", ("woman in ruins",), ("alley",)),
        Query("a dragon", ("dragons",)),
        Query("an alley", ("alley",)),
        Query("a leaf", ("leaf",)),
        Query("a machine", ("clay",), ("roof",)),
        Query("rusty metal", ("roof",), ("clay", "alley")),
        *map(Query, ("a dog", "a car", "a beach", "a plate of food")),
    ],
)
HELD_OUT = Cases(
    [
        Shot("walker", SINTEL, [(96, 126), (126, 156)], "A hooded traveller with a staff trudges through a blizzard."),
        Shot("woman's face", SINTEL, [(288, 322)], "A young woman with red hair listens sadly in dim firelight."),
        Shot("city", SINTEL, [(524, 548), (548, 572)], "Something flies over the roofs of an ancient city at sunset."),
        Shot(
            "woman and dragon", SINTEL, [(644, 674), (680, 710)], "A girl watches in shock as a huge dragon flies by."
        ),
        Shot("deer", STILLS, [(280, 281)], "A deer with antlers stands in a forest and turns its head."),
        Shot("rock", STILLS, [(460, 461)], "A sunlit boulder in front of blurred autumn foliage."),
        Shot(
            "rooftops", "phone-pq.mp4", [(46, 86), (86, 126)], "The camera pans over a wide glass roof on a grey day."
        ),
        Shot(
            "candies",
            CANDIES,
            [(0, 36), (36, 72), (72, 108), (108, 144)],
            "A large metal cylinder is seen pressing down on a pile of colorful candies, flattening them as if they "
            "were under a hydraulic press. The candies are crushed and broken into small pieces, creating a mess on "
            "the table.",
        ),
        Shot(
            "cookies",
            COOKIES,
            [(0, 42), (42, 84), (84, 126)],
            "A large metal cylinder is seen pressing down on a pile of Oreo cookies, flattening them as if they were "
            "under a hydraulic press.",
        ),
        Shot("cookies photo", COOKIES, [(5, 6), (25, 26), (60, 61), (110, 111)]),
    ],
    [
        Query([(CLAY, 5), (CLAY, 100)], ("candies", "cookies")),
        Query([(SINTEL, 504), (SINTEL, 616)], ("woman's face", "woman and dragon"), ("walker",)),
        Query([(SINTEL, 350), (SINTEL, 160)], ("walker",), ("woman's face", "woman and dragon")),
        Query([("phone-pq.mp4", 40)], ("rooftops",)),
        Query([(STILLS, 100)], ("rock",)),
        Query([(STILLS, 620)]),
        Query("a deer", ("deer",)),
        Query("a forest", ("deer",), ("rock",)),
        Query("a woman", ("woman's face", "woman and dragon"), ("walker", "city")),
        Query("a person in the snow", ("walker",)),
        Query("a sunset", ("city", "woman and dragon")),
        Query("a rock", ("rock",), ("walker",)),
        Query("a roof", ("rooftops",), ("city",)),
        Query("a hydraulic press", ("candies", "cookies")),
        Query("colorful candies", ("candies",)),
        *map(Query, ("a cat", "a football match", "a boat", "a computer screen")),
    ],
)


def read_shot(shot: Shot) -> tuple[list[list[Image.Image]], int]:
    """Return the frames of each moment, and the frame rate."""
    folders = (Path(os.environ[name]) for name in ("FVFLOW_TEST_FOOTAGE", "FVFLOW_TEST_CLIPS"))
    path = next(path for folder in folders for path in folder.rglob(shot.file))
    moments = [[] for _ in shot.moments]
    with av.open(path) as video:
        for number, frame in enumerate(islice(video.decode(video=0), shot.moments[-1][1])):
            for frames, (first, stop) in zip(moments, shot.moments, strict=True):
                if first <= number < stop:
                    frames.append(frame.to_image().crop(SINTEL_PICTURE if shot.file == SINTEL else None))
        return moments, round(video.streams.video[0].average_rate)


def write_clip(stem: Path, frames: list[Image.Image], fps: int, box=None, side=240, mirror=False) -> None:
    """Write the frames within `box`, with a shorter side of `side` pixels. One frame becomes a photo."""
    left, top, right, bottom = box or (0, 0, *frames[0].size)
    scale = side / min(right - left, bottom - top)
    size = [2 * round(length * scale / 2) for length in (right - left, bottom - top)]
    pixels = np.stack([frame.resize(size, Image.Resampling.BILINEAR, box) for frame in frames])
    if mirror:
        pixels = pixels[:, :, ::-1]
    stem.parent.mkdir(parents=True, exist_ok=True)
    if len(frames) == 1:
        Image.fromarray(pixels[0]).save(f"{stem}.jpg", quality=80)
    else:
        film(Path(f"{stem}.mp4"), pixels, fps=fps, options={"crf": "24"})


def random_box(size: tuple[int, int], random: np.random.Generator, zoom: float, aspect: float | None = None):
    """Place a rectangle anywhere in the picture. At a `zoom` of 1, it is the largest of its shape that fits."""
    width, height = size
    if aspect:
        width, height = min(width, height * aspect), min(height, width / aspect)
    left = random.uniform(0, size[0] - width * zoom)
    top = random.uniform(0, size[1] - height * zoom)
    return left, top, left + width * zoom, top + height * zoom


def write_copies(folder: Path, shots: list[Shot]) -> None:
    """Write each shot's first moment with its copies. Other moments are no copies, although they are cropped too."""
    random = np.random.default_rng(0)
    for shot in shots:
        (first, *others), fps = read_shot(shot)
        size = first[0].size
        trimmed = first[len(first) // 5 :]
        stem = f"{shot.name} 0-"
        write_clip(folder / f"{stem}original", first, fps)
        write_clip(folder / f"{stem}mirrored", trimmed, fps, side=200, mirror=True)
        write_clip(folder / f"{stem}enlarged 85%", first, fps, random_box(size, random, 0.85), side=280)
        write_clip(folder / f"{stem}mirrored 70%", trimmed, fps, random_box(size, random, 0.7), mirror=True)
        write_clip(folder / f"{stem}55%", first, fps, random_box(size, random, 0.55))
        write_clip(folder / f"{stem}square", trimmed, fps, random_box(size, random, 0.95, aspect=1))
        upright_or_wide = 9 / 16 if size[0] > size[1] else 16 / 9
        write_clip(folder / f"{stem}turned to 9:16", first, fps, random_box(size, random, 1, upright_or_wide), side=180)
        for number, frames in enumerate(others, 1):
            box = random_box(size, random, random.uniform(0.7, 1))
            write_clip(folder / f"{shot.name} {number}-original", frames, fps, box, mirror=number == 2)
        if shot.file == STILLS:
            write_takes(folder / f"{shot.name} take", first[0], random)


def write_takes(stem: Path, background: Image.Image, random: np.random.Generator) -> None:
    """Write clips and photos that are no copies: in each, a small figure takes another path over one background."""
    background = background.resize((640, 360))
    figure = ImageOps.invert(background.resize((25, 50)))
    for number, zoom in enumerate((1, 0.9, 0.75, 0.6)):
        path = random.normal(0, 3, (24, 2)).cumsum(axis=0) + random.normal((300, 150), 15)
        frames = [background.copy() for _ in path]
        for frame, position in zip(frames, path.round().astype(int).tolist(), strict=True):
            frame.paste(figure, position)
        box = random_box(background.size, random, zoom)
        write_clip(Path(f"{stem} {number}-original"), frames, 16, box)
        write_clip(Path(f"{stem} photo {number}-original"), frames[-1:], 16, box)


def report(what: str, right: int, wrong: int, missed: int, min_precision: float = 0.8) -> bool:
    precision = right / max(1, right + wrong)
    recall = right / (right + missed)
    print(f"{what}: precision {right} of {right + wrong}, recall {right} of {right + missed}")
    return precision >= min_precision and recall >= 0.75


def write_subjects(root: Path, cases: Cases) -> Path:
    """Write each moment of the captioned shots as a clip, and return their folder."""
    if not (root / "subjects").exists():
        for shot in filter(lambda shot: shot.caption, cases.shots):
            moments, fps = read_shot(shot)
            for number, frames in enumerate(moments):
                write_clip(root / f"subjects/{shot.name}-{number}", frames, fps, side=360)
    return root / "subjects"


def write_examples(folder: Path, frames: list[tuple[str, int]]) -> Path:
    if not folder.exists():
        for number, (file, frame) in enumerate(frames):
            (moment,), fps = read_shot(Shot("", file, [(frame, frame + 1)]))
            write_clip(folder / str(number), moment, fps, side=360)
    return folder


def copies(root: Path, cases: Cases, models: Models) -> bool:
    """A drop is right only if the clip is a copy, and the clip kept in its place shows the same moment."""
    if not (root / "copies").exists():
        write_copies(root / "copies", cases.shots)
    passed = True
    for picture_model in (None, models.pictures):
        curate(
            root / "copies",
            root / "copies-curated",
            stages="bars,duplicates",
            min_seconds=0,
            picture_model=picture_model,
        )
        rows = rows_of(root / "copies-curated")
        labels = {row["id"]: Path(row["file_name"]).stem.split("-") for row in rows}
        found = Counter()
        wrong = []
        for row in filter(lambda row: row["duplicate_of"], rows):
            moment, kind = labels[row["id"]]
            if kind != "original" and labels[row["duplicate_of"]][0] == moment:
                found[kind] += 1
            else:
                wrong.append(f"{moment} {kind}")
        kinds = {kind for _, kind in labels.values()} - {"original"} if picture_model else {"mirrored"}
        right = sum(found[kind] for kind in kinds)
        what = f"mirrored and cropped copies, {picture_model}" if picture_model else "mirrored copies, without a model"
        passed &= report(what, right, len(wrong), len(kinds) * len(cases.shots) - right, min_precision=1)
        originals = sum(kind == "original" for _, kind in labels.values())
        print(f"  found of {len(cases.shots)} each: {dict(found)}; dropped of {originals} that are no copy: {wrong}")
    return passed


def curate_subjects(root: Path, source: Path, **options: object) -> list[dict[str, str]]:
    """Curate with the filters alone. Return the rows, each with the name of its `shot`."""
    curate(source, root / "subjects-curated", stages=(), min_seconds=0, **options)
    rows = rows_of(root / "subjects-curated")
    return [row | {"shot": Path(row["file_name"]).stem.split("-")[0]} for row in rows]


def report_queries(what: str, answers: list[tuple[Query, list[dict[str, str]]]]) -> bool:
    right = 0
    wrong = []
    missed = []
    for query, rows in answers:
        for row in rows:
            is_right = row["shot"] in query.right
            if row["keep"] == "true" and is_right:
                right += 1
            elif is_right:
                missed.append((query.wanted, row["shot"]))
            elif row["keep"] == "true" and row["shot"] not in query.unclear:
                wrong.append((query.wanted, row["shot"]))
    passed = report(what, right, len(wrong), len(missed))
    print(f"  {len(answers)} queries on {len(answers[0][1])} clips; wrongly kept {wrong}; wrongly dropped {missed}")
    return passed


def pictures(root: Path, cases: Cases, models: Models) -> bool:
    clips = write_subjects(root, cases)
    answers = []
    for number, query in enumerate(cases.queries):
        if not isinstance(query.wanted, str):
            examples = write_examples(root / f"examples-{number}", query.wanted)
            answers.append((query, curate_subjects(root, clips, keep_like=examples, picture_model=models.pictures)))
    return report_queries(f"--keep-like, {models.pictures}", answers)


def phrases(root: Path, cases: Cases, models: Models) -> bool:
    clips = write_subjects(root, cases)
    queries = [query for query in cases.queries if isinstance(query.wanted, str)]
    # The first run embeds every phrase, so that the model is loaded only once.
    curate_subjects(root, clips, keep_showing=[query.wanted for query in queries], text_model=models.texts)
    answers = [
        (query, curate_subjects(root, clips, keep_showing=query.wanted, text_model=models.texts)) for query in queries
    ]
    return report_queries(f"--keep-showing, {models.texts}", answers)


def captions(root: Path, cases: Cases, models: Models) -> bool:
    """Give each clip its own caption, and in turn that of every other shot."""
    clips = sorted(write_subjects(root, cases).iterdir())
    shots = [shot for shot in cases.shots if shot.caption]
    names = [shot.name for shot in shots]
    flagged = Counter()
    unflagged = []
    for shift in range(len(shots)):
        captioned = [shots[(names.index(clip.stem.split("-")[0]) + shift) % len(shots)] for clip in clips]
        lines = (
            json.dumps({"file_name": str(clip), "caption": shot.caption})
            for clip, shot in zip(clips, captioned, strict=True)
        )
        (root / "captions.jsonl").write_text("\n".join(lines))
        rows = curate_subjects(root, root / "captions.jsonl", check_captions=True, text_model=models.texts)
        flagged[bool(shift)] += sum("may not fit" in row["detail"] for row in rows)
        pairs = zip(rows, captioned, strict=True)
        unflagged += [f"{row['shot']} as {shot.name}" for row, shot in pairs if shift and not row["detail"]]
    passed = report(f"--check-captions, {models.texts}", flagged[True], flagged[False], len(unflagged))
    print(f"  {flagged[False]} of {len(clips)} right captions were flagged; not flagged: {dict(Counter(unflagged))}")
    return passed


if __name__ == "__main__":
    parts = {part.__name__: part for part in (copies, pictures, phrases, captions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--tuning", action="store_true", help="measure the shots on which the defaults were chosen")
    parser.add_argument("--small", action="store_true", help=f"use {' and '.join(SMALL_MODELS)}, not the defaults")
    parser.add_argument("--folder", type=Path, help="keep the clips and their features here, for another run")
    arguments = parser.parse_args()
    cases = TUNING if arguments.tuning else HELD_OUT
    models = SMALL_MODELS if arguments.small else Models(PICTURE_MODEL, TEXT_MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.folder or Path(scratch)) / ("tuning" if arguments.tuning else "held-out")
        missed = [name for name in arguments.parts if not parts[name](root, cases, models)]
    if missed:
        raise SystemExit(f"Below the target: {', '.join(missed)}")

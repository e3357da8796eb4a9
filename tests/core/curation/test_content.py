"""Tests choosing clips by pictures and phrases, and checking captions.

The models are tiny and random, so they know only that a picture is like itself. For phrases, `colour_model` stands in
with embeddings whose right answers are known. benchmarks/curation_models.py measures the real models.
"""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastvideo_core.curation import worker
from fastvideo_core.errors import RequestError, WorkError
from fastvideo_core.files.cache import Cache
from fastvideo_core.inputs.detect import read_entries
from fastvideo_core.inputs.settings import SourceSettings
from fastvideo_core.media.decoder import Decoders
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tests.support import vision
from tests.support.footage import curate, edit, endpoint, film, rows_of, save, shot

COLOURS = {"blue": 2, "green": 1, "red": 0}  # in the order of the table's rows, each with its channel
OFFLINE_MODEL = "someone/a-model"  # the tests run with HF_HUB_OFFLINE


def tinted(colour):
    frames = shot(COLOURS[colour]) // 4
    frames[..., COLOURS[colour]] *= 4
    return frames


class ColourEncoder:
    """Embeds a picture as its strongest channel, and a text as the colours that it names, or else as faint noise."""

    def __init__(self, model):
        pass

    def embed(self, pictures):
        return np.eye(3)[[np.asarray(picture).mean(axis=(0, 1)).argmax() for picture in pictures]]

    def embed_texts(self, texts):
        (text,) = texts
        named = np.array([[colour in text.split() for colour in ("red", "green", "blue")]], float)
        return named if named.any() else np.random.default_rng(zlib.crc32(text.encode())).normal(0, 0.05, (1, 3))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {"picture_model": vision.picture_model(root / "pictures"), "text_model": vision.text_model(root / "texts")}


@pytest.fixture
def run_tiny(tmp_path, monkeypatch, models):
    """Write a clip and a picture of each colour in the working folder, and return a function that curates the clips."""
    monkeypatch.chdir(tmp_path)
    for colour in COLOURS:
        film(Path(f"in/{colour}.mp4"), tinted(colour))
        Image.fromarray(tinted(colour)[12]).save(f"{colour}.png")
    return lambda source="in", **options: curate(source, "out", **models | options)


@pytest.fixture
def run(run_tiny, monkeypatch):
    monkeypatch.setattr(worker, "PictureEncoder", ColourEncoder)
    monkeypatch.setattr(worker, "PictureTextEncoder", ColourEncoder)
    return run_tiny


def reasons():
    return {Path(row["file_name"]).stem: row["reason"] for row in rows_of("out")}


def column(name):
    return [row[name] for row in rows_of("out")]


def write_captions(**captions):
    for colour, caption in captions.items():
        Path(f"in/{colour}.txt").write_text(caption)


def page():
    return Path(write_report(str(Path("out").absolute()), ReportSettings()).report).read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_like": "red.png"}, ["unlike_pictures", "unlike_pictures", ""]),
        ({"keep_like": ["red.png", "blue.png"]}, ["", "unlike_pictures", ""]),
        ({"drop_like": "gr*.png"}, ["", "like_unwanted", ""]),
        ({"keep_showing": "a red hill"}, ["lacks_phrase", "lacks_phrase", ""]),
        ({"keep_showing": ["red, green hills", "blue"]}, ["", "", "lacks_phrase"]),
        ({"drop_showing": "blue"}, ["shows_unwanted", "", ""]),
        ({"keep_like": "*.png", "drop_showing": "red"}, ["", "", "shows_unwanted"]),
    ],
)
def test_filter_gives_each_dropped_clip_its_reason(run, options, expected):
    run(**options)
    assert column("reason") == expected


def test_real_architecture_scores_a_clip_highest_against_its_own_frame(run_tiny):
    run_tiny(keep_like="green.png", keep_showing="a hill")
    assert np.argmax(list(map(float, column("keep_like")))) == 1
    assert len(set(column("keep_showing"))) == 3


def test_nearer_pictures_decide_between_keeping_and_dropping(run_tiny):
    run_tiny(keep_like="green.png", drop_like="red.png", likeness_threshold=0)
    assert reasons()["green"] == ""
    assert reasons()["red"] == "like_unwanted"


def test_copy_is_kept_if_a_filter_drops_its_original(run):
    film(Path("in/red.mp4"), shot(1) // np.uint8([1, 2, 2]))
    film(Path("in/green.mp4"), shot(1)[2:] // np.uint8([2, 1, 2]) // 2 + shot(1)[2:] // np.uint8([2, 3, 4]) // 2)
    run(picture_model=None)
    assert reasons()["green"] == "duplicate"
    run(drop_showing="red")
    assert reasons()["green"] == ""


def test_user_can_keep_a_clip_that_a_filter_drops(run):
    run(keep_showing="red")
    edit("out", 0, keep="true")
    run(keep_showing="red")
    assert column("keep") == ["true", "false", "true"]


def test_user_can_keep_a_filtered_clip_in_a_table_without_as_written(run):
    run(keep_showing="red")
    edit("out", 0, keep="true")
    save("out", [{name: row[name] for name in row if name != "as_written"} for row in rows_of("out")])
    run(keep_showing="red")
    assert column("keep")[0] == "true"


def test_removing_a_filter_restores_the_table(run):
    run()
    header = list(rows_of("out")[0])
    run(keep_like="red.png", drop_showing="red")
    run()
    assert list(rows_of("out")[0]) == header
    assert column("keep") == ["true"] * 3


def test_other_phrase_and_picture_decode_no_video(run):
    run(keep_like="red.png", keep_showing="red")
    Path("in").rename("moved")
    assert run("moved", keep_like="blue.png", keep_showing="blue").decoded == 0
    assert column("keep") == ["true", "false", "false"]


def test_picture_that_is_replaced_under_its_name_is_embedded_again(run):
    run(keep_like="red.png")
    Path("blue.png").replace("red.png")
    run(keep_like="red.png")
    assert column("keep") == ["true", "false", "false"]


def test_both_models_share_one_decode_of_each_clip(run, monkeypatch):
    decoded = []
    decode = Decoders.decode
    monkeypatch.setattr(
        Decoders, "decode", lambda self, file, *rest: decoded.append(file.url) or decode(self, file, *rest)
    )
    run(keep_like="red.png", keep_showing="red")
    assert sorted(Path(url).name for url in decoded) == ["blue.mp4", "green.mp4", "red.mp4", "red.png"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent.png", "pictures of --keep-like"),
        ("broken.png", "Cannot read broken.png of --keep-like"),
        ("in/red.mp4", "red.mp4 of --keep-like is not a picture"),
    ],
)
def test_bad_picture_is_refused_before_any_work(run, location, message):
    Path("broken.png").write_text("not a picture")
    with pytest.raises(RequestError, match=message):
        run(keep_like=location)
    assert not Path("out").exists()


def test_caption_that_does_not_fit_is_flagged_but_kept(run):
    write_captions(blue="a blue hill", green="a red hill")
    summary = run(check_captions=True)
    assert ["may not fit" in detail for detail in column("detail")] == [False, True, False]
    assert summary.kept == 3
    assert "green.mp4" in summary.warnings[0]


def test_worst_of_several_captions_counts(run):
    Path("list.jsonl").write_text(json.dumps({"file_name": "in/red.mp4", "caption": ["a red hill", "a blue hill"]}))
    run("list.jsonl", check_captions=True)
    assert "may not fit" in column("detail")[0]


def test_captions_that_a_model_wrote_are_checked_in_the_same_run(run):
    with endpoint(lambda frames: "A view of a red hill.") as server:
        run(check_captions=True, captioner=server.url)
    assert ["may not fit" in detail for detail in column("detail")] == [True, True, False]


def test_users_own_caption_clears_the_flag(run):
    write_captions(green="a red hill")
    run(check_captions=True)
    edit("out", 1, caption="ohwx")
    assert "doubtful" not in page()
    run(check_captions=True)
    assert column("detail") == [""] * 3


def test_contact_sheet_groups_clips_by_what_was_seen(run):
    write_captions(blue="a blue hill", green="a red hill")
    run(check_captions=True, drop_showing="red")
    headings = re.findall(r"<h3[^>]*>([^<]+) <small>1<", page())
    assert headings == ["Kept", "Kept, with a doubtful caption", "Shows unwanted"]


def test_preprocess_reads_the_kept_clips_of_a_table_with_the_new_columns(run):
    write_captions(blue="a blue hill", green="a red hill", red="a red hill")
    run(check_captions=True, keep_like="*.png", drop_like="red.png", keep_showing="red green blue", drop_showing="red")
    entries = read_entries(SourceSettings(input="out/clips.csv"), Cache())
    assert [entry.captions for entry in entries if not entry.problem] == [("a blue hill",), ("a red hill",)]


@pytest.mark.parametrize("options", [{"keep_like": "red.png"}, {"keep_showing": "red"}, {"captioner": OFFLINE_MODEL}])
def test_offline_run_does_the_rest_and_fails_the_clips_that_need_the_model(run, options):
    film(Path("in/short copy.mp4"), tinted("red")[3:])
    with pytest.raises(WorkError, match="HF_HUB_OFFLINE"):
        run(picture_model=OFFLINE_MODEL, text_model=OFFLINE_MODEL, **options)
    assert column("reason") == ["failed", "failed", "failed", "duplicate"]


def test_offline_run_says_which_checks_it_left_out(run):
    write_captions(blue="a blue hill", green="a green hill", red="a red hill")
    summary = run(picture_model=OFFLINE_MODEL, text_model=OFFLINE_MODEL, check_captions=True)
    assert summary.kept == 3
    assert [warning.split(".")[0] for warning in summary.warnings] == [
        "Cropped copies were not looked for",
        "Captions were not checked",
    ]

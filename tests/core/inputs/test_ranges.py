"""Tests the many ways in which a table can give a clip's time range and crop."""

import datetime
import json

import numpy as np
import pytest

from tests.core.inputs.inputs import parquet, write
from tests.support.datasets import screened, verdicts_of
from tests.support.media import BLUE, RED, solid, write_video
from tests.support.numbered_clips import clip, frames_of, shown, warnings_of

# Each sample is (file name, caption, first frame), at 16 fps.
EXPECTED_SAMPLES = [("day.mp4", "dawn", 32), ("day.mp4", "dusk", 64)]  # from 2 to 3.5 s, and from 4 to 6 s
TIMESTAMPS = [["0:00:02.000", "0:00:03.500"], ["0:00:04.000", "0:00:06.000"]]


def csv_table(header, dawn, dusk, delimiter=","):
    """Return (file name, content) of a table with two rows, "dawn" and "dusk", that have these extra cells."""
    rows = (["video", *header, "caption"], ["day.mp4", *dawn, "dawn"], ["day.mp4", *dusk, "dusk"])
    return "t.csv", "\n".join(delimiter.join(f'"{cell}"' for cell in row) for row in rows)


def list_cell_table(column, cell, captions=("dawn", "dusk")):
    """Return (file name, content) of a one-row table whose cells list several ranges and captions."""
    return "t.csv", f'video,{column},caption\nday.mp4,"{cell}","{list(captions)}"'


def json_rows(dawn, dusk):
    return [{"path": "day.mp4", "caption": "dawn"} | dawn, {"path": "day.mp4", "caption": "dusk"} | dusk]


SEGMENTS = [{"start": 2, "end": 3.5, "caption": "dawn"}, {"start": 4, "end": 6, "caption": "dusk"}]
TABLES = {
    "seconds": csv_table(["start", "end"], [2, 3.5], [4, 6]),
    "spelt out": csv_table(["Start Time (s)", "End Time (s)"], [2, 3.5], [4, 6]),
    "camel case": csv_table(["clipStartSec", "clipEndSec"], ["2s", "3.5s"], ["4s", "6s"]),
    "unit first": csv_table(["time_start", "time_end"], [2, 3.5], [4, ""]),
    "in and out": csv_table(["in", "out"], ["0:02", "0:03.5"], ["00:00:04", "00:00:06"]),
    "decimal commas": csv_table(["start", "end"], ["2,0", "3,500"], ["4", "6,0"], ";"),
    "full-width digits": csv_table(["start", "end"], ["２", "３．５"], ["４", "６"]),
    "a duration": csv_table(["start", "duration"], [2, 1.5], [4, 2]),
    "an end outranks a duration": csv_table(["start", "end", "duration"], [2, 3.5, 6], [4, -1, 6]),
    "milliseconds": csv_table(["start_ms", "end_ms"], ["2,000", 3500], [4000, 6000]),
    "frames": csv_table(["start_frame", "end_frame"], [32, 56], ["64.0", "96.0"]),
    "a count of frames": csv_table(["frame_start", "num_frames"], [32, 24], [64, 32]),
    "PySceneDetect, whose frames count from 1": csv_table(
        ["Start Frame", "Start Timecode", "End Frame", "End Timecode"],
        [33, "00:00:02.000", 56, "00:00:03.500"],
        [65, "00:00:04.000", 96, "00:00:06.000"],
    ),
    "subtitles": csv_table(["time_range"], ["00:00:02,000 --> 00:00:03,500"], ["4-6"]),
    "Koala": csv_table(["timestamp"], [TIMESTAMPS[0]], [TIMESTAMPS[1]]),
    "MiraData": csv_table(["timestamp", "framestamp"], [TIMESTAMPS[0], [32, 56]], [TIMESTAMPS[1], [64, 96]]),
    "Panda": list_cell_table("timestamp", TIMESTAMPS),
    "Open-Sora": list_cell_table("timestamp", list(map(tuple, TIMESTAMPS))),
    "numpy": list_cell_table("segments", np.array([[2, 3.5], [4, 6]])),
    "numpy's scalars": list_cell_table("segments", [[np.float64(2), np.float64(3.5)], [np.float64(4), np.float64(6)]]),
    "two lists": ("t.csv", "video,start,end,caption\nday.mp4,[2 4],[3.5 6],['dawn' 'dusk']"),
    "Open-Sora-Plan": ("t.json", json.dumps(json_rows({"cut": [32, 56]}, {"cut": [64, 96]}))),
    "objects": (
        "t.json",
        json.dumps(json_rows({"range": {"end": 3.5, "start": 2}}, {"range": {"start": 4, "end": 6}})),
    ),
    "nested": ("t.json", json.dumps({"video": "day.mp4", "segments": SEGMENTS})),
    "ActivityNet": ("t.json", json.dumps({"day": {"timestamps": [[2, 3.5], [4, 6]], "sentences": ["dawn", "dusk"]}})),
    "a sidecar": ("day.json", json.dumps(SEGMENTS)),
    "parquet": (
        "t.parquet",
        parquet(json_rows(*({"start": datetime.timedelta(seconds=at), "end": at + 1.5} for at in (2, 4)))),
    ),
}


def write_input(folder, name, content):
    """Write the six-second clip day.mp4 and the given table."""
    return write(folder, {"day.mp4": clip(96), name: content})


@pytest.mark.parametrize("form", TABLES)
def test_every_range_notation_gives_the_same_samples(tmp_path, decoders, form):
    assert shown(decoders, write_input(tmp_path, *TABLES[form])) == EXPECTED_SAMPLES


def test_windows_stay_inside_their_range(tmp_path, decoders):
    write_input(tmp_path, *csv_table(["start", "end"], [2, 3.5], [5, 5.5]))
    assert shown(decoders, tmp_path, clips_per_video=9) == [
        *(("day.mp4", "dawn", at) for at in (32, 41)),
        ("day.mp4", "too_short"),
    ]
    starts = {shown(decoders, tmp_path, do_temporal_sample=True, seed=seed)[0][2] for seed in range(6)}
    assert len(starts) > 2
    assert starts <= set(range(32, 48))


def test_sample_id_of_a_range_does_not_depend_on_other_rows_or_notation(tmp_path):
    def ids(*rows):
        write_input(tmp_path, "t.csv", "video,start,end,caption\n" + "\n".join(f"day.mp4,{row}" for row in rows))
        return {each.caption: each.id for each in screened(tmp_path, "/nowhere").screened.samples}

    alone = ids("4,6,dusk")
    among = ids("2,4,dawn", "0:04,6.0,dusk", "4,5,early dusk")
    assert alone["dusk"] == among["dusk"]
    assert len(set(among.values())) == 3


def test_rows_are_duplicates_only_when_their_ranges_are_also_equal(tmp_path, decoders):
    write_input(tmp_path, "t.csv", "video,start,end,caption\nday.mp4,2,3,x\nday.mp4,4,5,x\nday.mp4,4,5,x")
    assert shown(decoders, tmp_path) == [("day.mp4", "x", 32), ("day.mp4", "x", 64), ("day.mp4", "duplicate")]


@pytest.mark.parametrize(
    ("table", "detail"),
    [
        (csv_table(["start", "end"], [2, 4], [5, 4]), "does not end after its start"),
        (csv_table(["start", "end"], [2, 4], ["soon", 4]), "'soon' is no time"),
        (csv_table(["start", "end"], [2, 4], ["inf", 4]), "has no start"),
        (csv_table(["range"], [[2, 4]], [[-2, 4]]), "'-2' is no time"),
        (csv_table(["start", "end"], [2, 4], [64, 96]), "--ranges frames"),
        (csv_table(["start", "end"], [2, 4], [0, 2000]), "milliseconds"),
    ],
)
def test_invalid_range_rejects_only_its_row(tmp_path, table, detail):
    screening = screened(write_input(tmp_path, *table), "/nowhere").screened
    (verdict,) = screening.left_out
    assert [each.caption for each in screening.samples] == ["dawn"]
    assert verdict.reason == "bad_range"
    assert detail in verdict.detail


def test_unequal_numbers_of_ranges_and_captions_are_rejected(tmp_path):
    write_input(tmp_path, *list_cell_table("timestamp", TIMESTAMPS, "abc"))
    assert "2 ranges and 3 captions" in verdicts_of(tmp_path, "/nowhere")["day.mp4"]["detail"]


def test_ranges_flag_sets_the_unit_or_ignores_the_ranges(tmp_path, decoders):
    write_input(tmp_path, *csv_table(["start", "end"], [32, 56], [64, 96]))
    assert shown(decoders, tmp_path, ranges="frames") == EXPECTED_SAMPLES
    assert shown(decoders, tmp_path, ranges="ignore") == [("day.mp4", "dawn", 0), ("day.mp4", "dusk", 0)]
    assert warnings_of(tmp_path, ranges="ignore") == ""


def test_clip_already_cut_to_its_range_is_read_whole(tmp_path, decoders):
    write_input(tmp_path, *csv_table(["timestamp"], [["0:01:10", "0:01:16"]], [["0:00:02", "0:00:08"]]))
    assert shown(decoders, tmp_path) == [("day.mp4", "dawn", 0), ("day.mp4", "dusk", 0)]
    assert "cut already" in warnings_of(tmp_path)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("timestamp", "2024-05-01 10:00:00"),
        ("start_time", 1714557600),
        ("timestamps", [0, 0.5, 1, 1.5]),
        ("start_offset_samples", 48000),
        ("bbox", [0, 0, 16, 16]),
        ("cropped", True),
        ("original_video", "depth.mp4"),
    ],
)
def test_unused_column_that_may_select_footage_gives_a_warning(tmp_path, decoders, column, cell):
    write_input(tmp_path, *csv_table([column], [cell], [cell]))
    assert [each[2] for each in shown(decoders, tmp_path)] == [0, 0]
    assert f"the column '{column}' is not used" in warnings_of(tmp_path)


def test_descriptive_columns_give_no_warning(tmp_path):
    names = ["duration", "num_frames", "fps", "width", "aes", "id", "source", "friend", "url"]
    assert (
        warnings_of(
            write_input(
                tmp_path, *csv_table(names, *[[6, 96, 16, 32, 5.5, 1, "web", "x", "https://a.example/?v=1"]] * 2)
            )
        )
        == ""
    )


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"crop_x": 48, "crop_y": 16, "crop_w": 16, "crop_h": 20}, {}),
        ({"crop_left": 48, "crop_top": 16, "crop_right": 64, "crop_bottom": 36}, {}),
        ({"crop": "crop=16:20:48:16"}, {}),
        ({"crop": "16x20+48+16"}, {}),
        ({"crop_xywh": ["48", "16", "16px", "20"]}, {}),
        ({"crop": {"x": 48, "y": 16, "width": 16, "height": 20}}, {}),
        ({"crop": [48, 64, 16, 36], "cut": [0, 9]}, {}),
        ({"crop_xyxy": "48 16 64 36"}, {}),
        ({"crop": [48, 16, 16, 20]}, {"crops": "xywh"}),
    ],
)
def test_every_crop_notation_gives_the_same_crop(tmp_path, decoders, cells, options):
    frames = solid(RED, 9, 40, 96).copy()
    frames[:, 16:36, 48:64] = BLUE
    write_video(tmp_path / "a.mkv", frames, codec="ffv1", pix_fmt="bgr0")
    write(tmp_path, {"t.json": json.dumps([{"path": "a.mkv", "caption": "blue"} | cells])})
    (sample,) = screened(tmp_path, "/nowhere", **options).screened.samples  # uncropped, it is too wide
    assert sample.clip.probe.width == 16
    assert sample.clip.probe.height == 20
    assert frames_of(decoders, sample).movedim(1, -1).flatten(0, 2).unique(dim=0).tolist() == [list(BLUE)]


def test_crop_outside_the_frame_rejects_its_row(tmp_path, decoders):
    write_input(tmp_path, *csv_table(["crop"], [""], ["30x32+8+0"]))
    assert shown(decoders, tmp_path) == [("day.mp4", "dawn", 0), ("day.mp4", "bad_crop")]

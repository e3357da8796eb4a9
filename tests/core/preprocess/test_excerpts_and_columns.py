"""Tests that time ranges, crops and extra columns of an input table reach the stored rows."""

import json
from collections import Counter

import pytest

from fastvideo_core import ValidationSettings, collate, open_dataset
from fastvideo_core.dataset.verify import verify_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.entry import ClipDetails, Entry
from fastvideo_core.inputs.samples.selection import KeptColumns
from fastvideo_core.models.families import open_model
from fastvideo_core.sampling.case_planner import plan_cases
from fastvideo_core.sampling.inputs import read_clip
from tests.core.inputs.inputs import parquet, write
from tests.support import reference
from tests.support.commands import parsed_settings
from tests.support.datasets import NOTHING, build, raw_rows, rerun, screened
from tests.support.media import sidecar_folder, textured, write_video
from tests.support.numbered_clips import clip
from tests.support.web import serve


def test_range_and_crop_apply_to_rows_and_validation_references_after_a_table_edit(tmp_path):
    video = reference.frames(write_video(tmp_path / "in/day.mp4", textured(0, 96, 32, 64)), 96)
    table = "video,start,end,crop,caption\nday.mp4,1,2,32x32+0+0,a\nday.mp4,{},6,32x32+32+0,b"
    build(write(tmp_path / "in", {"t.csv": table.format(4)}), tmp_path / "out")

    # Editing one range encodes only that row again.
    write(tmp_path / "in", {"t.csv": table.format(5)})
    assert rerun(tmp_path / "out")["encoded"] == NOTHING | {"vae": 1}

    # The rows hold the selected frames and pixels.
    expected = {"a": video[16:25, ..., :32], "b": video[80:89, ..., 32:]}
    assert sorted((row["caption"], row["duration_sec"]) for row in raw_rows(tmp_path / "out")) == [("a", 1), ("b", 1)]
    for row in raw_rows(tmp_path / "out"):
        reference.assert_close(row["vae_latent"], reference.posterior(expected[row["caption"]]).mean[0])

    # The reference clips for validation hold the same pixels.
    settings = ValidationSettings.parse({"model_path": "tiny", "data_path": tmp_path / "out", "output_dir": "/nowhere"})
    cases = plan_cases(settings, open_model("tiny", settings.cache))
    assert [read_clip(case.reference, settings.cache).equal(expected[case.caption]) for case in cases] == [True, True]


def test_long_video_is_downloaded_once_for_all_its_ranges_and_shards(tmp_path):
    rows = "".join(f"day.mp4,{9 * number},9,same\n" for number in range(20))
    write(tmp_path / "in", {"day.mp4": clip(180), "t.csv": f"video,start_frame,num_frames,caption\n{rows}"})
    fetched = Counter()
    with serve(
        tmp_path / "in", before=lambda request, path: fetched.update([path.name] * ("Range" not in request.headers))
    ) as server:
        summary = build(f"{server.url}/t.csv", tmp_path / "out", num_frames=1, samples_per_file=9)
    assert summary["rows"] == 20
    assert summary["shards"] == 3
    assert fetched["day.mp4"] == 1


def test_clips_embedded_in_parquet_give_the_same_rows_as_separate_files(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 2)
    rows = [
        {"video": {"bytes": each.read_bytes(), "path": None}, "text": each.with_suffix(".txt").read_text()}
        for each in sorted(clips.glob("*.mp4"))
    ]
    build(write(tmp_path / "hub", {"data/train-00000-of-00001.parquet": parquet(rows)}), tmp_path / "out")
    assert build(clips, tmp_path / "out")["encoded"] == NOTHING
    assert len(raw_rows(tmp_path / "out")) == 2


TABLE = (
    "file_name,text,Aes Score,code,size_bytes,nsfw,fps,note\n0.mp4,a,{},007,10,FALSE,30,\n1.mp4,b,4.5,12,,true,25,=1+1"
)


def test_kept_columns_are_typed_and_changing_them_needs_no_encoding(tmp_path):
    clips = write(sidecar_folder(tmp_path / "in", 2), {"metadata.csv": TABLE.format(5)})
    out = tmp_path / "out"
    build(clips, out)

    # Adding the columns to an existing dataset runs no model. `repr` also compares the types.
    assert build(clips, out, keep_columns=True)["encoded"] == NOTHING
    names = ["aes_score", "code", "size_bytes", "nsfw", "source_fps", "note", "fps"]
    expected = [[5.0, "007", 10, False, 30, None, 16.0], [4.5, "12", None, True, 25, "=1+1", 16.0]]
    for rows in (open_dataset(out), open_dataset(out, "t2v")):
        assert repr([[row[name] for name in names] for row in rows]) == repr(expected)
    assert collate(open_dataset(out)[:])["aes_score"] == [5, 4.5]

    # Editing one cell counts only its row as written.
    write(clips, {"metadata.csv": TABLE.format(6)})
    summary = rerun(out)
    assert summary["encoded"] == NOTHING
    assert summary["written"] == 1
    assert summary["reused"] == 1
    assert open_dataset(out).column("aes_score") == [6, 4.5]
    assert verify_dataset(str(out)).problems == []

    # Columns can be removed again.
    assert build(clips, out, keep_columns="code")["encoded"] == NOTHING
    assert {"code", "aes_score"} & open_dataset(out)[0].keys() == {"code"}


def kept_columns(folder, **options):
    return [each.kept for each in screened(folder, "/nowhere", **options).screened.samples]


def test_kept_list_is_split_across_ranges_and_url_queries_are_removed(tmp_path):
    row = {"path": "a.mp4", "text": ["a", "b"], "cut": [[0, 9], [9, 18]], "score": [0.25, 0.5], "tags": ["x"]}
    row |= {"url": "https://a.example/?v=1", "signed": "https://a.example/a?X-Amz-Signature=secret"}
    write(tmp_path, {"a.mp4": clip(18), "t.json": json.dumps([row])})
    shared_columns = {"tags": '["x"]', "url": "https://a.example/", "signed": "https://a.example/a"}
    assert kept_columns(tmp_path, keep_columns="score,tags,url,signed") == [
        shared_columns | {"score": 0.25},
        shared_columns | {"score": 0.5},
    ]
    with pytest.raises(RequestError, match="no column 'scores'"):
        kept_columns(tmp_path, keep_columns="scores")


def test_sidecar_json_fields_can_be_kept_as_columns(tmp_path):
    write(tmp_path, {"a.mp4": clip(), "a.json": '{"caption": "a", "score": 3}', "b.mp4": clip(), "b.txt": "b"})
    assert kept_columns(tmp_path, keep_columns="all") == [{"score": 3}, {"score": None}]


@pytest.mark.parametrize(("given", "names"), [([], ("all",)), (["a,b"], ("a", "b")), (["--seed", "1"], ("all",))])
def test_keep_columns_flag_works_with_or_without_names(given, names):
    tokens = ["plan", "--model-path", "tiny", "--input", "a", "--output-dir", "b", "--keep-columns", *given]
    assert parsed_settings(tokens).keep_columns == names


@pytest.mark.parametrize(("part", "stored"), [("depth", "source_fps"), ("source", "_fps"), ("s", "_fps")])
def test_kept_column_with_a_reserved_name_gets_a_prefix_that_no_part_has(part, stored):
    entry = Entry("a.mp4", ("a cat",), details=ClipDetails(kept={"fps": 30}))
    assert KeptColumns([entry], ["fps"], [part]).values(entry) == {stored: 30}

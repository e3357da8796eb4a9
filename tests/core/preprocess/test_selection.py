"""Tests trigger words, default captions, `--exclude`, and trial runs with `--max-samples`."""

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.inputs.samples.selection import with_trigger_word
from tests.support.datasets import build, screened
from tests.support.media import sidecar_folder, write_sample


def captions_by_file(location):
    dataset = open_dataset(location)
    return dict(zip(dataset.column("file_name"), dataset.column("caption"), strict=True))


@pytest.mark.parametrize(
    ("caption", "result"),
    [
        ("a dog runs", "sks, a dog runs"),
        ("a sks dog", "a sks dog"),
        ("two desks", "sks, two desks"),
        ("[trigger] runs to [trigger]", "sks runs to sks"),
        ("一只sks在跑", "一只sks在跑"),
    ],
)
def test_trigger_word_is_prepended_unless_present_or_given_a_placeholder(caption, result):
    assert with_trigger_word(caption, "sks") == result


def test_changing_the_trigger_word_reencodes_only_text(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 2)
    (clips / "0.txt").write_text("a dog")
    (clips / "1.txt").unlink()
    build(clips, tmp_path / "out", trigger_word="sks", default_caption="a video of [trigger]")
    assert captions_by_file(tmp_path / "out") == {"0.mp4": "sks, a dog", "1.mp4": "a video of sks"}
    encoded = build(clips, tmp_path / "out", trigger_word=1990, default_caption="a video of [trigger]")["encoded"]
    assert encoded["vae"] == 0
    assert encoded["text"] == 2
    assert captions_by_file(tmp_path / "out") == {"0.mp4": "1990, a dog", "1.mp4": "a video of 1990"}


def test_default_caption_is_used_for_a_table_without_captions(tmp_path):
    write_sample(tmp_path, "a.mp4", "unused")
    (tmp_path / "t.csv").write_text("file_name\na.mp4\n")
    assert screened(tmp_path / "t.csv", tmp_path / "out", default_caption="x").screened.samples[0].caption == "x"


@pytest.fixture(scope="module")
def input_tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for name in ("a.mp4", "b [1].mp4", "old/c.mp4", "new/c.mp4", "new/d_old.mp4"):
        write_sample(root / "in", name, name)
    (root / "skip.txt").write_bytes("# blurry\r\nA.MP4\r\nnew\\c.mp4\r\n".encode("utf-16"))
    return root


@pytest.mark.parametrize(
    ("exclude", "gone"),
    [
        ("*_old.mp4", {"new/d_old.mp4"}),
        ("old", {"old/c.mp4"}),
        ("c.mp4", {"old/c.mp4", "new/c.mp4"}),
        (["b [1].mp4", "in/new/"], {"b [1].mp4", "new/c.mp4", "new/d_old.mp4"}),
        ("in/old/c.mp4", {"old/c.mp4"}),
        ("skip.txt", {"a.mp4", "new/c.mp4"}),
    ],
)
def test_exclude_matches_globs_folders_file_names_and_list_files(input_tree, monkeypatch, exclude, gone):
    monkeypatch.chdir(input_tree)
    found = screened(input_tree / "in", input_tree / "out", exclude=exclude).screened
    assert set(found.unused_files.names["excluded"]) == gone
    assert len(found.samples) == 5 - len(gone)
    assert len(found.warnings) == 1


def test_exclude_pattern_that_matches_nothing_gives_a_warning(input_tree):
    assert (
        "'e.mp4' matches no file"
        in screened(input_tree / "in", input_tree / "out", exclude="e.mp4").screened.warnings[0]
    )


def test_missing_exclude_list_file_is_an_error(input_tree):
    with pytest.raises(RequestError, match=r"absent\.txt does not exist"):
        screened(input_tree / "in", input_tree / "out", exclude=str(input_tree / "absent.txt"))


def test_edited_exclude_list_takes_effect_on_the_next_run(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 3)
    listed = tmp_path / "skip.txt"
    for text, kept in (("0.mp4", {"1.mp4", "2.mp4"}), ("1.mp4", {"0.mp4", "2.mp4"})):
        listed.write_text(text)
        build(clips, tmp_path / "out", exclude=str(listed))
        assert captions_by_file(tmp_path / "out").keys() == kept


def test_trial_rows_are_reused_and_max_samples_cannot_discard_stored_rows(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 10)
    assert build(clips, tmp_path / "out", max_samples=2)["rows"] == 2
    assert build(clips, tmp_path / "out", max_samples=3)["encoded"]["vae"] == 1
    full = build(clips, tmp_path / "out")
    assert full["rows"] == 10
    assert full["reused"] == 3
    assert full["encoded"]["vae"] == 7
    with pytest.raises(RequestError, match="--max-samples 9 would discard"):
        build(clips, tmp_path / "out", max_samples=9)


def test_max_samples_counts_only_usable_samples(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 2)
    for number in range(30):
        (clips / f"empty{number}.mp4").touch()
    assert len(screened(clips, tmp_path / "out", max_samples=2).screened.samples) == 2


def test_guessed_encoding_warning_quotes_a_line_and_charset_fixes_it(tmp_path):
    clips = sidecar_folder(tmp_path / "in", 1)
    (clips / "0.txt").write_bytes("Kočka běží přes řeku".encode("cp1250"))
    (warning,) = screened(clips, tmp_path / "out").screened.warnings
    assert "Koèka bìží pøes øeku" in warning
    assert "--charset" in warning
    mended = screened(clips, tmp_path / "out", charset="cp1250").screened
    assert mended.samples[0].caption == "Kočka běží přes řeku"
    assert mended.warnings == []


def test_rollout_warns_about_an_ignored_column_of_file_names(tmp_path):
    (tmp_path / "t.csv").write_text("clipfile,caption\na.mp4,a dog\n")
    (warning,) = screened(tmp_path / "t.csv", tmp_path / "out", preprocess_task="ode_trajectory").screened.warnings
    assert "clipfile" in warning
    assert "--path-column" in warning

"""A layout from a user's package."""

import shutil

import pytest

from fastvideo_core import open_dataset
from fastvideo_core.errors import RequestError
from fastvideo_core.files import limits
from fastvideo_core.files.locations import filesystem
from tests.core.inputs.inputs import read, write
from tests.support.datasets import build
from tests.support.extensions import example, installed
from tests.support.media import sidecar_folder

SCENES = """<scenes>
<scene file="day\\A.mp4"><note> a café </note><note>a bar</note></scene>
<scene file="gone.mp4"><note>lost</note></scene>
<scene file="b.mp4"/>
</scenes>"""
FILES = {"scenes.xml": SCENES, "day/a.mp4": b"A", "b.mp4": b"B", "metadata.csv": "path,text\nb.mp4,from the table"}
EXPECTED = [("b.mp4", (), b"B"), ("day/a.mp4", ("a café", "a bar"), b"A"), ("gone.mp4", ("lost",), "missing")]


@pytest.fixture
def scenes(tmp_path):
    with installed(tmp_path / "site", *example("A layout")):
        yield write(tmp_path / "set", FILES)


def own(tmp_path, **layouts):
    code = "from fastvideo_core import Layout\n" + "".join(f"{name} = {each}\n" for name, each in layouts.items())
    return installed(tmp_path / "site", code, {"fvflow.layouts": {name: f"mine:{name}" for name in layouts}})


def test_the_manuals_example_builds_a_dataset(scenes, tmp_path):
    folder = sidecar_folder(tmp_path / "in", 2)
    write(
        folder,
        {"scenes.xml": SCENES.replace("day\\A", "1").replace("<note>a bar</note>", "").replace("b.mp4", "0.mp4")},
    )
    summary = build(folder, tmp_path / "out")
    assert [(row["file_name"], row["caption"]) for row in open_dataset(tmp_path / "out")] == [("1.mp4", "a café")]
    assert summary["rejections"] == {"missing": 1, "no_caption": 1}


@pytest.mark.parametrize("place", ["file", "folder", "zip", "tar", pytest.param("s3", marks=pytest.mark.s3)])
def test_it_is_asked_before_ours_wherever_the_input_is(scenes, request, place):
    location = scenes / "scenes.xml" if place == "file" else scenes
    if place == "s3":
        fs, path = filesystem(location := request.getfixturevalue("bucket"))
        fs.put(f"{scenes}/", path, recursive=True)
    elif place in ("zip", "tar"):
        location = shutil.make_archive(str(scenes.with_name("packed")), place, scenes.parent, "set")
    assert read(location) == EXPECTED


def test_other_inputs_are_read_as_before(scenes):
    (scenes / "scenes.xml").unlink()
    assert read(scenes) == [("b.mp4", ("from the table",), b"B")]


def test_it_gets_the_media_root_and_the_limits(scenes, tmp_path, monkeypatch):
    assert read(write(tmp_path / "lists", {"scenes.xml": SCENES}), media_root=scenes) == EXPECTED
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100)
    with pytest.raises(RequestError, match=r"scenes\.xml is past the limit of 100 bytes"):
        read(scenes)


def test_it_reads_text_beside_the_given_file_in_the_users_charset(tmp_path):
    write(tmp_path, {"a.mp4": b"A", "notes": "кошка спит\r\n".encode("cp1251")})
    with own(tmp_path, notes="Layout(lambda source: [(name, (source.text('notes'),)) for name in source.files])"):
        assert read(tmp_path / "a.mp4", charset="cp1251") == [("a.mp4", ("кошка спит",), b"A")]


@pytest.mark.parametrize(("order", "caption"), [(-1, "two"), (1, "one")])
def test_the_lower_order_wins(tmp_path, order, caption):
    one = "Layout(lambda _: [('b.mp4', 'one')])"
    two = f"Layout(lambda _: [('b.mp4', 'two')], order={order})"
    with own(tmp_path, one=one, two=two):
        assert read(write(tmp_path / "set", FILES)) == [("b.mp4", (caption,), b"B")]


@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"one": "Layout(lambda _: [])", "two": "Layout(lambda _: [])"}, "layouts one and two each take .*set"),
        ({"one": "Layout(lambda _: {}['key'])"}, r"layout 'one' failed on .*set \(KeyError: 'key'\)"),
        ({"one": "Layout(lambda _: (each for each in ()))"}, "must return a list or None, not a generator"),
        ({"one": "Layout(lambda _: ['b.mp4'])"}, "layout 'one' failed"),
        ({"one": "Layout(lambda source: source.text('gone.xml'))"}, r"needs gone\.xml, which is not there"),
        ({"one": "__import__('not_installed')"}, "layout 'one' cannot be imported"),
        ({"one": "print"}, r"not an instance of fastvideo_core\.Layout"),
        ({"fastvideo": "Layout(print)"}, "Rename the entry point"),
    ],
)
def test_a_broken_or_rival_layout_stops_the_run_and_is_named(tmp_path, layouts, message):
    with own(tmp_path, **layouts), pytest.raises(RequestError, match=message):
        read(write(tmp_path / "set", FILES))

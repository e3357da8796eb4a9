"""Tests input layouts that a user's package registers through the `fvflow.layouts` entry point."""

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

SCENES_XML = """<scenes>
<scene file="day\\A.mp4"><note> a café </note><note>a bar</note></scene>
<scene file="gone.mp4"><note>lost</note></scene>
<scene file="b.mp4"/>
</scenes>"""
FILES = {"scenes.xml": SCENES_XML, "day/a.mp4": b"A", "b.mp4": b"B", "metadata.csv": "path,text\nb.mp4,from the table"}
EXPECTED = [("b.mp4", (), b"B"), ("day/a.mp4", ("a café", "a bar"), b"A"), ("gone.mp4", ("lost",), "missing")]


@pytest.fixture
def scenes(tmp_path):
    """Install the manual's example layout, and yield an input folder in that layout."""
    with installed(tmp_path / "site", *example("A layout")):
        yield write(tmp_path / "set", FILES)


def install_layouts(tmp_path, **layouts):
    """Return a context manager that installs each layout, given as source code, under its keyword's name."""
    code = "from fastvideo_core import Layout\n" + "".join(f"{name} = {each}\n" for name, each in layouts.items())
    return installed(tmp_path / "site", code, {"fvflow.layouts": {name: f"mine:{name}" for name in layouts}})


def test_example_layout_from_the_manual_builds_a_dataset(scenes, tmp_path):
    folder = sidecar_folder(tmp_path / "in", 2)
    write(
        folder,
        {"scenes.xml": SCENES_XML.replace("day\\A", "1").replace("<note>a bar</note>", "").replace("b.mp4", "0.mp4")},
    )
    summary = build(folder, tmp_path / "out")
    assert [(row["file_name"], row["caption"]) for row in open_dataset(tmp_path / "out")] == [("1.mp4", "a café")]
    assert summary["rejections"] == {"missing": 1, "no_caption": 1}


@pytest.mark.parametrize("place", ["file", "folder", "zip", "tar", pytest.param("s3", marks=pytest.mark.s3)])
def test_custom_layout_takes_precedence_over_builtin_layouts_in_any_location(scenes, request, place):
    location = scenes / "scenes.xml" if place == "file" else scenes
    if place == "s3":
        fs, path = filesystem(location := request.getfixturevalue("bucket"))
        fs.put(f"{scenes}/", path, recursive=True)
    elif place in ("zip", "tar"):
        location = shutil.make_archive(str(scenes.with_name("packed")), place, scenes.parent, "set")
    assert read(location) == EXPECTED


def test_builtin_layout_is_used_when_the_custom_layout_does_not_match(scenes):
    (scenes / "scenes.xml").unlink()
    assert read(scenes) == [("b.mp4", ("from the table",), b"B")]


def test_custom_layout_respects_the_media_root(scenes, tmp_path, monkeypatch):
    assert read(write(tmp_path / "lists", {"scenes.xml": SCENES_XML}), media_root=scenes) == EXPECTED


def test_custom_layout_respects_the_table_size_limit(scenes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 100)
    with pytest.raises(RequestError, match=r"scenes\.xml is past the limit of 100 bytes"):
        read(scenes)


def test_custom_layout_reads_a_sibling_file_in_the_given_charset(tmp_path):
    write(tmp_path, {"a.mp4": b"A", "notes": "кошка спит\r\n".encode("cp1251")})
    with install_layouts(
        tmp_path, notes="Layout(lambda source: [(name, (source.text('notes'),)) for name in source.files])"
    ):
        assert read(tmp_path / "a.mp4", charset="cp1251") == [("a.mp4", ("кошка спит",), b"A")]


@pytest.mark.parametrize(("order", "caption"), [(-1, "two"), (1, "one")])
def test_layout_with_the_lower_order_takes_precedence(tmp_path, order, caption):
    one = "Layout(lambda _: [('b.mp4', 'one')])"
    two = f"Layout(lambda _: [('b.mp4', 'two')], order={order})"
    with install_layouts(tmp_path, one=one, two=two):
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
def test_broken_or_conflicting_layout_is_named_in_the_error(tmp_path, layouts, message):
    with install_layouts(tmp_path, **layouts), pytest.raises(RequestError, match=message):
        read(write(tmp_path / "set", FILES))

"""Tests the HTML report of a curation run, which shows an animated preview of each clip."""

import base64
import io
import re
from pathlib import Path

import numpy as np
from PIL import Image

from fastvideo_core.report import curation
from fastvideo_core.report.page import write_report
from fastvideo_core.report.settings import ReportSettings
from tests.support.footage import curate, edit, film, rows_of, shot


def embedded_previews(page):
    found = re.findall(r'src="data:image/webp;base64,([^"]+)"', page)
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in found]


def test_report_shows_previews_duplicates_and_charts_without_the_source_videos(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1), shot(2))
    film(tmp_path / "in/b.mp4", shot(2)[2:])
    curate(tmp_path / "in", out := tmp_path / "out", min_motion=0.5)
    edit(out, 0, caption="<b>mine")

    # Move the videos away, so that the report cannot read them.
    (tmp_path / "in").rename(tmp_path / "gone")
    page = Path(write_report(str(out), ReportSettings()).report).read_text()

    # Captions are HTML-escaped.
    assert "&lt;b&gt;mine" in page
    assert "<b>mine" not in page

    # The three clips have animated previews, and the duplicate is followed by its original.
    assert page.count("the better copy") == 1
    for preview, frame in zip(embedded_previews(page), (shot(1)[0], shot(2)[0], shot(2)[2], shot(2)[0]), strict=True):
        assert preview.n_frames == 6
        assert np.abs(np.asarray(preview.convert("RGB")) - frame.astype(int)).mean() < 12

    # Each chart shows its threshold.
    charts = [base64.b64decode(each).decode() for each in re.findall(r'svg\+xml;base64,([^"]+)"', page)]
    assert [re.search(r"threshold ([\d.]+)", each)[1] for each in charts] == ["1", "40", "0.5", "6"]


def report_of(out):
    return Path(write_report(str(out), ReportSettings()).report).read_text()


def test_long_report_is_one_file_that_shows_every_reason_and_says_what_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(curation, "_CLIPS_IN_A_REPORT", 3)
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(5)))
    curate(tmp_path / "in", out := tmp_path / "out")
    edit(out, 4, keep="false")
    page = report_of(out)
    assert re.findall(r"clip-[0-9a-f]{12}", page) == [rows_of(out)[number]["id"] for number in (0, 1, 4)]
    assert "These are the first 2." in page
    links = re.findall(r'<a href="([^"]+)">([^<]+)', page)
    assert [text for _, text in links] == ["Kept 4", "Dropped by you 1"]
    assert all(f'<h3 id="{link.removeprefix("#")}"' in page for link, _ in links)


def test_pair_of_duplicates_shows_each_folder_and_size(tmp_path):
    film(tmp_path / "in/camera/a.mp4", shot(1, height=128, width=192))
    film(tmp_path / "in/phone/a.mp4", shot(1, height=128, width=192)[:, ::2, ::2])
    curate(tmp_path / "in", tmp_path / "out")
    assert re.findall(r"(\w+)/a.mp4</code>\s+(\d+x\d+)", report_of(tmp_path / "out")) == [
        ("phone", "96x64"),
        ("camera", "192x128"),
    ]


def test_curating_again_rewrites_the_contact_sheet(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    curate(tmp_path / "in", out := tmp_path / "out")
    report_of(out)
    edit(out, 0, caption="my new words")
    curate(tmp_path / "in", out)
    assert "my new words" in (out / "report.html").read_text()


def test_curating_again_leaves_the_users_own_report_alone(tmp_path):
    film(tmp_path / "in/a.mp4", shot(1))
    curate(tmp_path / "in", out := tmp_path / "out")
    (out / "report.html").write_text("mine")
    curate(tmp_path / "in", out)
    assert (out / "report.html").read_text() == "mine"

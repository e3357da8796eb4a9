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


def test_long_report_is_split_into_pages_that_cover_every_clip(tmp_path, monkeypatch):
    monkeypatch.setattr(curation, "_CLIPS_ON_A_PAGE", 6)
    film(tmp_path / "in/a.mp4", *(shot(seed, 16) for seed in range(14)))
    curate(tmp_path / "in", out := tmp_path / "out")
    page = Path(write_report(str(out), ReportSettings()).report).read_text()
    extra_pages = [(out / link).read_text() for link in re.findall(r'href="(report-clips/[^"]+)"', page)]
    assert [len(embedded_previews(each)) for each in (page, *extra_pages)] == [12, 6, 6, 2]
    assert re.findall(r"clip-[0-9a-f]{12}", "".join(extra_pages)) == [row["id"] for row in rows_of(out)]
    assert all((out / "report-clips" / link).exists() for link in re.findall(r'<a href="([^"]+)"', extra_pages[0]))

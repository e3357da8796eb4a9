"""Checks of what a page in headless Chromium shows.

Set FVFLOW_TEST_SCREENSHOTS to a folder to keep the screenshots.
"""

import os
import re
from pathlib import Path

from playwright.sync_api import expect


def check_and_screenshot(page, name, tmp_path):
    """Assert that no caption or file name was interpreted as HTML or Markdown, and save a screenshot."""
    assert page.evaluate("window.hacked") is None
    assert page.locator("img[src=x], a[href=x], strong:text-is('bold'), b:has-text('empty')").count() == 0
    page.screenshot(path=Path(os.environ.get("FVFLOW_TEST_SCREENSHOTS", tmp_path), f"{name}.png"), full_page=True)


def log_in(page, server):
    page.goto(server.ui + "/")
    page.locator("input[type=password]").fill((server.state / "password").read_text().strip())
    page.keyboard.press("Enter")
    page.wait_for_url("**/dashboard*")


def assert_fits_a_phone(page, name, tmp_path):
    """Assert that nothing overflows horizontally in a phone-sized window."""
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator("details").evaluate_all("all => all.forEach(it => it.open = true)")
    too_wide = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.innerText.slice(0, 60))"
    assert page.locator("html, .card, .tile").evaluate_all(too_wide) == []
    check_and_screenshot(page, name, tmp_path)


def at_both_widths(page, name, tmp_path):
    """Yield once at a laptop's size and once at a phone's, and take a screenshot of what was checked at each."""
    for device, (width, height) in {"phone": (390, 800), "laptop": (1280, 720)}.items():
        page.set_viewport_size({"width": width, "height": height})
        yield
        check_and_screenshot(page, f"{name}-{device}", tmp_path)


def assert_first_screen_says(page, pattern, name, tmp_path):
    """Assert that the open run's banner has this text, and can be read to its end without scrolling."""
    banner = page.locator("#fvflow-banner")
    for _ in at_both_widths(page, name, tmp_path):
        expect(banner).to_contain_text(re.compile(pattern))
        expect(banner).to_be_in_viewport(ratio=1)

"""The HTML report of a registration, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from voxwarp import register
from voxwarp.errors import collect_warnings, warn

MARKUP_FILE_NAME = '<img src=x onerror="document.title=1">&amp;.nii.gz'
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def result(pair, tmp_path_factory):
    """A result with labels, a mask, markup in a file name, and a warning that names a keyword."""

    def issue_warning(stage, _fraction):
        if stage == "deformable":
            warn("<b>Pass</b> `refine=False`.")

    moving_path = shutil.copy(pair.moving, tmp_path_factory.mktemp("inputs") / MARKUP_FILE_NAME)
    with collect_warnings():
        return register(pair.fixed, moving_path, labels=pair.labels, fixed_mask=pair.labels[0], progress=issue_warning)


@pytest.fixture(scope="module")
def requested_urls():
    """The URLs that `page` has requested."""
    return []


@pytest.fixture(scope="module")
def page(result, requested_urls, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report") / "result"
    result.save(directory)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS).new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto((directory / "report.html").as_uri())
        yield page


def test_markup_in_a_file_name_is_shown_as_text(page):
    assert page.inner_text("h1") == f"{MARKUP_FILE_NAME} onto fixed.nii.gz"


def test_warning_is_shown_as_text_without_backticks(page):
    assert page.inner_text("#warnings") == "<b>Pass</b> refine=False."


def test_page_requests_no_other_resource(page, requested_urls):
    assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]


def test_every_figure_is_decoded(page):
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [320] * 21


def test_each_label_has_a_dice_meter(page, result):
    assert page.locator("#dice meter").count() == len(result.summary["dice"]["labels"])


def test_controls_change_the_overlay(page):
    overlay = page.locator(".stack").first
    screenshots = {overlay.screenshot()}
    page.fill("#wipe", "10")
    screenshots.add(overlay.screenshot())
    page.check("#show-before")
    screenshots.add(overlay.screenshot())
    assert len(screenshots) == 3

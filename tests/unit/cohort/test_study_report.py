"""The outliers, the table and the HTML page of a study."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from studies import read_table

from voxwarp.cohort.report import find_outliers, write_overview_file
from voxwarp.cohort.study import PairRecord, Study

INJECTED_TEXT = "=<img src=x onerror=alert(1)>"
NAME_CELLS = "tbody td:nth-child(2)"


def make_rows(row_count):
    rng = np.random.default_rng(0)
    return [
        PairRecord(
            name=f"n{index}",
            inputs={"fixed": "/f.nii", "moving": f"/scan{index}.nii"},
            verdict="ok",
            output=f"pairs/n{index}",
            scores={"similarity": rng.uniform(0.6, 0.7), "sd_log_j": rng.uniform(0.4, 0.5), "size_ratio": 1.0},
            seconds=1 + index / 10,
            model="none" if index == 321 else "brain",
        )
        for index in range(row_count)
    ]


@pytest.fixture
def rows_with_outliers():
    rows = make_rows(30)
    rows[0].scores["similarity"] = 0.3
    rows[1].scores["similarity"] = 0.99
    rows[2].scores["size_ratio"] = 1.5
    return rows


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """The overview files of 5000 rows, of which row 77 is an outlier and row 4000 failed."""
    directory = tmp_path_factory.mktemp("study")
    rows = make_rows(5000)
    rows[77].scores["sd_log_j"] = 2
    rows[4000] = replace(
        rows[4000], verdict="failed", reason=INJECTED_TEXT, output=None, scores={}, seconds=None, model=""
    )
    for name in ("results.csv", "index.html"):
        write_overview_file(Study(directory, "batch", rows), directory / name)
    return directory


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def requested_urls():
    return []


@pytest.fixture
def page(browser, study_directory, requested_urls):
    with browser.new_page() as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto((study_directory / "index.html").as_uri())
        yield page


def get_first_name(page):
    return page.locator(NAME_CELLS).first.inner_text().strip()


def test_outliers_deviate_in_the_unfavourable_direction(rows_with_outliers):
    assert find_outliers(rows_with_outliers) == [["low similarity"], [], ["large"], *[[]] * 27]


def test_small_study_has_no_outliers(rows_with_outliers):
    assert not any(find_outliers(rows_with_outliers[:5]))


def test_table_escapes_formulas(study_directory):
    assert read_table(study_directory / "results.csv")[4000]["reason"] == f"'{INJECTED_TEXT}"


def test_page_lists_failures_as_text_and_then_outliers(page):
    name_cells = page.locator(NAME_CELLS)
    assert name_cells.count() == 100
    assert INJECTED_TEXT in name_cells.first.inner_text()
    assert "Outlier: rough" in name_cells.nth(1).inner_text()
    assert name_cells.nth(1).locator("a").get_attribute("href") == "pairs/n77/report.html"


def test_page_sorts_and_paginates_with_few_local_requests(page, requested_urls, study_directory):
    for expected in ("/scan0.nii", "/scan4999.nii"):
        page.get_by_role("button", name="Seconds").click()
        assert get_first_name(page) == expected
    page.get_by_role("button", name="Next").click()
    assert get_first_name(page) == "/scan4899.nii"
    assert len(requested_urls) < 500
    assert all(url.startswith(study_directory.as_uri()) for url in requested_urls)


def test_table_and_page_show_the_model_of_each_pair(page, study_directory):
    assert [row["model"] for row in read_table(study_directory / "results.csv")[320:322]] == ["brain", "none"]
    for expected in ("brain", "none"):
        page.get_by_role("button", name="Model").click()
        assert page.locator("tbody td:last-child").first.inner_text() == expected
    assert get_first_name(page) == "/scan321.nii"


def test_page_filters_in_any_letter_case(page):
    page.fill("#filter", "SCAN123")
    assert page.locator(NAME_CELLS).count() == 11

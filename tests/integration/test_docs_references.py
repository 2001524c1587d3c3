"""The manual's links, file names, flags and generated API reference agree with the repository."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from voxwarp.cli import app

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
COMMANDS = typer.main.get_command(app).commands
# The pages that document the flags of each command, in addition to `register`'s options
COMMAND_PAGES = {
    "register": [],
    "motion": ["motion.md"],
    "apply": ["results.md", "studies.md"],
    "convert": ["results.md"],
    "jacobian": ["results.md"],
    "evaluate": ["results.md"],
    "batch": ["studies.md"],
    "template": ["studies.md"],
    "segment": ["segmentation.md"],
    "train": ["training.md"],
}
FLAG_PATTERN = r"(?<![\w-])--[a-z][a-z-]*"


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_resolvable(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


def list_flags(command):
    return {
        flag
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"""(?:\]\(|src=")(?!https?:)([^)"]+)""", read_prose(page))
    assert [link for link in links if not is_resolvable(page, link)] == []


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_named_source_files_exist(name):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", read_prose(ROOT / "docs" / name))
    assert paths
    assert [path for path in paths if not (ROOT / "src/voxwarp" / path).exists()] == []


@pytest.mark.parametrize("command_name", COMMAND_PAGES)
def test_every_flag_is_documented(command_name):
    text = "".join(
        (ROOT / "docs" / name).read_text("utf-8") for name in ["registering.md", *COMMAND_PAGES[command_name]]
    )
    documented_flags = {"--output", *re.findall(FLAG_PATTERN, text)}  # The pages use its short form, -o.
    assert list_flags(COMMANDS[command_name]) - documented_flags == set()


def test_every_flag_in_an_option_table_exists():
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    first_cells = " ".join(re.findall(r"^\| `--.*? \|", text, re.MULTILINE))
    documented_flags = set(re.findall(FLAG_PATTERN, first_cells))
    assert documented_flags
    assert documented_flags - {"--help"}.union(*map(list_flags, COMMANDS.values())) == set()


def test_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    actual = generator["PAGE_PATH"].read_text("utf-8")
    assert actual == generator["render_page"](), "Run `python docs/generate_api.py`."


def test_every_entry_of_the_api_reference_has_a_description():
    entries = re.findall(r"^#{3,4} (.*)\n((?:(?!#).*\n)*)", read_prose(ROOT / "docs/api.md"), re.MULTILINE)
    assert entries
    undescribed = [title for title, text in entries if not re.sub("A subclass of .*", "", text).strip()]
    assert [title for title in undescribed if not title.startswith("`forward(")] == []  # Its class describes it.

"""The translation of Python keywords in messages to command-line flags."""

import pytest

from voxwarp.cli.keywords import translate_keywords
from voxwarp.errors import unquote_keywords

PATHS_WITH_BACKTICKS = ["/data/`model`.nii", "`model`/a.nii", "sub`model`", "a.`model`", "`Model`", "`two words`"]


@pytest.mark.parametrize(
    ("keyword", "expected"),
    [
        ("`model`", "--model"),
        ("`fixed_mask`", "--fixed-mask"),
        ("`overwrite=True`", "--overwrite"),
        ("`refine=False`", "--no-refine"),
        ('`preset="fast"`', "--preset fast"),
        ("`preset='fast'`", "--preset fast"),
        ("`label_weight=0`", "--label-weight 0"),
        ('`device="cuda:1"`', "--device cuda:1"),
        ("`start_from`", "--from"),
        ('`start_from="brain"`', "--from brain"),
        ("`images`", "IMAGES"),
    ],
)
def test_keyword_is_translated_to_its_flag(keyword, expected):
    assert translate_keywords(f"Pass {keyword}.") == f"Pass {expected}."


def test_every_keyword_in_a_message_is_translated():
    assert translate_keywords("`aligned=True`: omit `model`, or `init`") == "--aligned: omit --model, or --init"


@pytest.mark.parametrize("convert", [translate_keywords, unquote_keywords])
@pytest.mark.parametrize("path", PATHS_WITH_BACKTICKS)
def test_backticks_in_a_path_are_preserved(convert, path):
    assert convert(f"{path}: no such file.") == f"{path}: no such file."


def test_unquoting_keeps_the_python_spelling():
    assert unquote_keywords('Pass `preset="fast"` or `model`.') == 'Pass preset="fast" or model.'

"""Translation of the Python keywords in library messages to command-line flags.

Library code never names a flag. It writes a keyword in backticks, as `errors.py` describes.
"""

from voxwarp.errors import KEYWORD_PATTERN

# The keywords whose spelling on the command line is not a flag of the same name
_SPELLINGS = {
    "data": "INPUT",
    "fixed": "FIXED",
    "image": "IMAGE",
    "images": "IMAGES",
    "moving": "MOVING",
    "start_from": "--from",
    "transforms": "TRANSFORM",
}


def translate_keywords(message: str) -> str:
    """Return `message` with each keyword in backticks replaced by the flag that has the same effect."""
    return KEYWORD_PATTERN.sub(lambda match: _format_flag(match[1], match[2]), message)


def _format_flag(keyword: str, value: str | None) -> str:
    name = keyword.replace("_", "-")
    if value == "False":
        return f"--no-{name}"
    flag = _SPELLINGS.get(keyword, f"--{name}")
    return flag if value in (None, "True") else f"{flag} {value}"

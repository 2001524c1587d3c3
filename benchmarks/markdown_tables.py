"""The benchmarks' tables, which docs/ holds between the markers `<!-- name -->` and `<!-- /name -->`."""

import os
import platform
import re
import sys
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
DEFAULT_PAGE = "benchmarks.md"


def report_table(options, name, header, rows, page=DEFAULT_PAGE):
    """Print a table and, if `options.publish` is set, write it into `page`. `rows` may be a generator."""
    lines = [format_row(header), format_row(["---"] * len(header))]
    for row in rows:
        lines.append(format_row(row))
        print(lines[-1], file=sys.stderr, flush=True)  # A table can take an hour, so each row is shown as progress.
    footer = f"Measured on {describe_machine()}."
    if options.quick:
        footer = "A quick run: the sizes in the titles do not apply, and the figures are not representative."
    table = "\n".join([*lines, "", footer])
    print(table, end="\n\n", flush=True)
    if options.publish:
        before, _, after = split_page(name, page)
        (DOCS_DIRECTORY / page).write_text(f"{before}\n{table}\n{after}", "utf-8")


def read_published_rows(name, page=DEFAULT_PAGE):
    """Return the cells of each row of the table `name` in `page`, without the header."""
    lines = split_page(name, page)[1].splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][2:]


def split_page(name, page):
    """Return the text of `page` up to and including the table's start marker, the table, and the rest."""
    text = (DOCS_DIRECTORY / page).read_text("utf-8")
    start_marker = f"<!-- {name} -->"
    start = text.index(start_marker) + len(start_marker)
    stop = text.index(f"<!-- /{name} -->")
    return text[:start], text[start:stop], text[stop:]


def format_row(cells):
    """Return `cells` as one line of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def describe_machine():
    """Return the number of usable cores, the CPU's model and, on Linux, whether it has AVX-512."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = f"{core_count} core{'s' if core_count > 1 else ''}"
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    if model := re.search(r"model name\s*: (.*)", cpuinfo):
        return f"{cores} of {model[1]} {'with' if 'avx512f' in cpuinfo else 'without'} AVX-512"
    return f"{cores} of {platform.processor()}"

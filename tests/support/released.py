"""Access to the files that the released code wrote in format version 1 (see fixtures/format_v1/generate.py).

Version 1 derives pair names and fingerprints from absolute paths and modification times. Its formulas are restated
here, independently of the source, so that a copy in a temporary directory equals what the release writes there.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/format_v1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
RECORDED_ROOT = Path(EXPECTED["root"])

_REGISTRATION_OPTIONS = {
    "transform": "deformable",
    "aligned": False,
    "preset": "default",
    "metric": "auto",
    "same_subject": False,
    "smoothness": 1.0,
    "model": None,
    "refine": None,
    "volume": None,
    "spacing": None,
}
_APPLY_OPTIONS = {"spacing": None, "interpolation": "label", "coordinates": None, "force": False}
_TRAINING_OPTIONS = {
    "network": "pyramid",
    "metric": "auto",
    "smoothness": 1.0,
    "label_weight": 1.0,
    "minutes": None,
    "steps": 20,
    "batch": 2,
    "aligned": False,
    "spacing": 6.0,
    "seed": 0,
    "synthesize": False,
    "textured": False,
}
_TRAINING_SPLIT = [[0, 1, 2], None, [[0, 1], [1, 2], [2, 0]]]
_IMAGE_NAMES = ["s0.nii.gz", "s1.nii.gz", "s2.nii.gz"]


def copy_moved_project(parent_directory):
    """Return a byte-exact copy with new modification times, as `cp -r` makes. Its stored paths are stale."""
    root = parent_directory.resolve() / RECORDED_ROOT.name
    return shutil.copytree(FIXTURE_DIRECTORY / "project", root, copy_function=shutil.copyfile)


def restore_project(parent_directory, bundled_model=None):
    """Return a copy whose paths, pair names, fingerprints and modification times are valid at its location.

    With `bundled_model`, the study and the template have the fingerprints of a run with that `--model`.
    """
    root = copy_moved_project(parent_directory)
    _replace_strings(root, {str(RECORDED_ROOT): str(root)})
    recorded = _compute_identifiers(RECORDED_ROOT, FIXTURE_DIRECTORY / "project")
    pair_names = {_compute_pair_name(RECORDED_ROOT, name): _compute_pair_name(root, name) for name in _IMAGE_NAMES}
    for path in sorted(root.rglob("*"), reverse=True):
        if (stem := path.name.split(".")[0]) in pair_names:
            path.rename(path.with_name(path.name.replace(stem, pair_names[stem])))
    _replace_strings(root, dict(zip(recorded, _compute_identifiers(root, root, bundled_model), strict=True)))
    for path in root.rglob("*"):
        os.utime(path, ns=(EXPECTED["mtime_ns"], EXPECTED["mtime_ns"]))
    return root


def _replace_strings(root, replacements):
    """Replace each key in the text files below `root`. Every key must occur, which verifies the formulas."""
    missing = set(replacements)
    for path in root.rglob("*"):
        if path.suffix in (".json", ".csv", ".html") or path.name == "fingerprint":
            content = path.read_bytes()
            for old, new in replacements.items():
                if old.encode() in content:
                    missing.discard(old)
                    content = content.replace(old.encode(), new.encode())
            path.write_bytes(content)
    assert not missing, f"not in the fixtures: {missing}"


def _compute_pair_name(root, image_name):
    digest = hashlib.sha256(os.fsencode(root / "scans" / image_name)).hexdigest()[:10]
    return f"{root.name}_{image_name.split('.')[0]}_{digest}"


def _compute_identifiers(root, storage_root, bundled_model=None):
    """Return the pair names and fingerprints of a project at `root`, with the file sizes below `storage_root`."""

    def compute_fingerprint(paths, description, other_signatures=()):
        sizes = [(storage_root / path.relative_to(root)).stat().st_size for path in paths]
        signatures = [[(str(path), size, EXPECTED["mtime_ns"])] for path, size in zip(paths, sizes, strict=True)]
        return hashlib.sha256(json.dumps([[*signatures, *other_signatures], description]).encode()).hexdigest()

    options = _REGISTRATION_OPTIONS | {"model": bundled_model}
    model_signatures = [[]] if bundled_model else []  # Its name is a path without files.
    image_paths = [root / "scans" / name for name in _IMAGE_NAMES]
    atlas_labels = root / "atlas_labels.nii.gz"
    pairs_directory = root / "study/pairs"
    apply_options = compute_fingerprint([], [str(atlas_labels), str(pairs_directory), [], _APPLY_OPTIONS])
    training_inputs = [root / directory / name for name in _IMAGE_NAMES for directory in ("scans", "labels")]
    identifiers = [
        compute_fingerprint(image_paths, [options, 1], model_signatures),
        compute_fingerprint(training_inputs, [_TRAINING_OPTIONS, *_TRAINING_SPLIT]),
        apply_options,
    ]
    for image_path in image_paths:
        pair_name = _compute_pair_name(root, image_path.name)
        sources = {"fixed": root / "atlas.nii.gz", "fixed_labels": atlas_labels}
        sources |= {"moving": image_path, "moving_labels": root / "labels" / image_path.name}
        source_names = {role: str(path) for role, path in sources.items()}
        summary_path = pairs_directory / pair_name / "summary.json"
        identifiers += [
            pair_name,
            compute_fingerprint(sources.values(), [source_names, options], model_signatures),
            compute_fingerprint([summary_path], compute_fingerprint([atlas_labels], apply_options)),
        ]
    return identifiers

"""The selection of a model for each pair of a study."""

import numpy as np
import pytest
from studies import read_table, use_in_process_pool

import voxwarp
from voxwarp.geometry.resample import resample


@pytest.mark.slow
def test_batch_uses_the_model_only_for_whole_brains(tmp_path, monkeypatch):
    use_in_process_pool(monkeypatch)
    template = voxwarp.read_image("mni152")
    brain = resample(template, voxwarp.Affine(np.eye(4)), template.grid.with_spacing(3))
    slab = np.zeros_like(brain.data)
    slab[:, :, 24:32] = brain.data[:, :, 24:32]
    paths = [tmp_path / "brain.nii", tmp_path / "slab.nii"]
    for path, data in zip(paths, (brain.data, slab), strict=True):
        voxwarp.write_image(voxwarp.Image(data, brain.grid), path)
    study = voxwarp.batch(paths[0], paths, tmp_path / "study", preset="fast")
    assert [row.model for row in study.rows] == ["brain", "none"]
    assert [row["model"] for row in read_table(study.folder / "results.csv")] == ["brain", "none"]

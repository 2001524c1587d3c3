"""Training replaces only its own outputs, identifies inputs by content, and reports what it does not use."""

import logging
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from log_hooks import call_on_message
from numpy.testing import assert_array_equal
from phantoms import make_grid, make_head_phantom, make_smooth_deformation, save_image
from released import EXPECTED, restore_project

import voxwarp
from voxwarp import InputError, InputWarning, LabelMap
from voxwarp.models.serialization import read_tensors, write_tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than none")

OUTPUT_NAMES = ["cohort.safetensors", "cohort.csv", "cohort.html"]
PAIR = ("scans/s0.nii.gz", "scans/s1.nii.gz")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, caplog):
    """The working directory, with three 2-D images, their labels, and finished models in models/."""
    caplog.set_level(logging.INFO, "voxwarp")
    monkeypatch.chdir(root := restore_project(tmp_path))
    return root


def train_model(output="cohort.safetensors", images="scans", **options):
    return voxwarp.train(images, output, **{"steps": 2, "spacing": 6.0} | options)


def interrupt_training(message_prefix="Step 1:", **options):
    def raise_interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), call_on_message(message_prefix, raise_interrupt):
        train_model(**options)


def copy_finished_model():
    for name in OUTPUT_NAMES:
        shutil.copy(Path("models/pyramid").with_suffix(Path(name).suffix), name)


def read_outputs():
    return [Path(name).read_bytes() for name in OUTPUT_NAMES]


def test_overwrite_keeps_the_finished_model_until_the_new_run_ends(caplog):
    copy_finished_model()
    old_outputs = read_outputs()
    interrupt_training(overwrite=True)
    assert read_outputs() == old_outputs
    with pytest.raises(InputError, match="`overwrite=True`"):
        train_model()
    train_model(overwrite=True)
    assert "Resuming from step 1" in caplog.messages
    assert all(new != old for new, old in zip(read_outputs(), old_outputs, strict=True))
    assert not list(Path().glob(".*"))


def test_unfinished_model_is_identified(run_cli):
    interrupt_training()
    with pytest.warns(InputWarning, match="unfinished model"):
        voxwarp.load_model("cohort.safetensors")
    assert "unfinished model" in run_cli("register", *PAIR, "--model", "cohort.safetensors", "-o", "result")[2]
    train_model()
    with warnings.catch_warnings(action="error"):
        voxwarp.load_model("cohort.safetensors")


@pytest.mark.parametrize("name", ["cohort.csv", "cohort.html"])
@pytest.mark.parametrize("earlier_run", ["none", "finished", "interrupted"])
def test_foreign_file_beside_the_model_is_never_replaced(name, earlier_run):
    if earlier_run == "finished":
        copy_finished_model()
    elif earlier_run == "interrupted":
        interrupt_training("Step 0:")
    Path(name).write_text("subject,age\ns0,71\n")
    with pytest.raises(InputError, match=f"{name}.*never replaced"):
        train_model(overwrite=True)
    assert Path(name).read_text() == "subject,age\ns0,71\n"


def test_file_created_during_training_is_kept_and_the_run_resumes(caplog):
    def write_table():
        Path("cohort.csv").write_text("subject,age\n")

    with pytest.raises(InputError, match="never replaced"), call_on_message("Without a model", write_table):
        train_model()
    assert Path("cohort.csv").rename("subjects.csv").read_text() == "subject,age\n"
    train_model()
    assert "Resuming from step 2" in caplog.messages


def test_edited_log_of_an_interrupted_run_needs_overwrite():
    interrupt_training()
    with Path("cohort.csv").open("a") as file:
        file.write("my note\n")
    with pytest.raises(InputError, match=r"cohort\.csv: has changed.*`overwrite=True`"):
        train_model()


def test_unfinished_run_with_other_options_is_not_resumed():
    interrupt_training()
    with pytest.raises(InputError, match="unfinished run"):
        train_model(steps=3)


def test_finished_model_is_not_replaced_without_overwrite(run_failing_command):
    copy_finished_model()
    assert "--overwrite" in run_failing_command("train", "scans", "--steps", 1, "-o", "cohort.safetensors")


def test_own_outputs_are_replaced_with_overwrite():
    train_model(steps=1)
    assert train_model(overwrite=True).training["settings"]["steps"] == 2


def test_released_checkpoint_does_not_replace_a_foreign_log():
    Path("interrupted/model.csv").write_text("subject,age\n")
    with pytest.raises(InputError, match="never replaced"):
        voxwarp.train(output="interrupted/model.safetensors", **EXPECTED["interrupted"]["options"])


def test_start_model_below_the_home_directory_is_not_replaced(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    model = "~/models/pyramid.safetensors"
    with pytest.raises(InputError, match="is an input"):
        train_model(model, start_from=model, spacing=None, overwrite=True)


def test_moved_and_touched_project_resumes(project, monkeypatch, caplog):
    interrupt_training()
    monkeypatch.chdir(shutil.copytree(project, project.with_name("moved"), copy_function=shutil.copyfile))
    train_model()
    assert "Resuming from step 1" in caplog.messages


def test_image_replaced_with_equal_size_and_time_does_not_resume():
    def write_phantom(name, seed):
        image, _ = make_head_phantom(make_grid((36, 40), 3.2), make_smooth_deformation(3, seed, flat=True))
        path = save_image(image, Path("uncompressed", name))
        os.utime(path, ns=(0, 0))

    Path("uncompressed").mkdir()
    write_phantom("a.nii", 0)
    write_phantom("b.nii", 1)
    interrupt_training(images="uncompressed")
    write_phantom("b.nii", 2)
    with pytest.raises(InputError, match="other images"):
        train_model(images="uncompressed")


@pytest.mark.parametrize("options", [{"labels": "labels"}, {}, {"network": "voxelmorph", "metric": "mse"}])
def test_untrained_model_warns_and_registers_like_no_model(options):
    with pytest.warns(InputWarning, match="no better than none"):
        train_model(steps=1, spacing=None, **options)
    with pytest.warns(InputWarning, match="network is not used"):
        actual = voxwarp.register(*PAIR, model="cohort.safetensors")
    assert_array_equal(actual.transform.displacement, voxwarp.register(*PAIR).transform.displacement)
    assert "no better than no model" in Path("cohort.html").read_text("utf-8")
    assert "network" in voxwarp.register(*PAIR, model="cohort.safetensors", refine=False).summary["seconds"]


def test_model_smoothness_below_one_applies():
    tensors, header = read_tensors(Path("models/pyramid.safetensors"))

    def compute_displacement(model_smoothness, smoothness):
        write_tensors(Path("m.safetensors"), tensors, header | {"refinement": {"smoothness": model_smoothness}})
        return voxwarp.register(*PAIR, model="m.safetensors", smoothness=smoothness).transform.displacement

    actual = compute_displacement(0.25, 1)
    assert_array_equal(actual, compute_displacement(1, 0.25))
    assert np.abs(actual - compute_displacement(1, 1)).max() > 0.1


@pytest.mark.parametrize("unused", ["scans/site_2", "scans/s0_seg.nii.gz", "labels/site_2"])
def test_unused_input_is_reported(unused):
    if unused.endswith("site_2"):
        Path(unused).mkdir()
    shutil.copy("labels/s0.nii.gz", unused)
    with pytest.warns(InputWarning, match=f"{unused}: not used"):
        interrupt_training("Network input", labels="labels")


def test_image_missing_from_the_pairs_table_is_reported():
    Path("pairs.csv").write_text("fixed,moving\nscans/s0.nii.gz,scans/s1.nii.gz\n")
    with pytest.warns(InputWarning, match="^scans/s2.nii.gz: not used"):
        interrupt_training("Network input", pairs="pairs.csv")


def test_conflicting_label_maps_in_the_pairs_table_are_rejected():
    rows = [f"scans/s0.nii.gz,scans/s{index}.nii.gz,labels/s{index}.nii.gz,labels/s{index}.nii.gz" for index in (1, 2)]
    Path("pairs.csv").write_text("\n".join(["fixed,moving,fixed_labels,moving_labels", *rows]))
    with pytest.raises(InputError, match=r"labels/s1\.nii\.gz and .*labels/s2\.nii\.gz as the labels"):
        train_model(pairs="pairs.csv")


def test_validation_list_reads_a_name_that_starts_with_a_hash(caplog):
    shutil.copy("atlas.nii.gz", "scans/#4.nii.gz")
    Path("held_out.txt").write_text("# Held-out images\n#4\ns2\n")
    interrupt_training("Network input", validation="held_out.txt")
    assert "4 images, 0 labelled; 2 held out" in caplog.messages


def test_empty_validation_list_is_rejected():
    Path("held_out.txt").write_text("# Held-out images\n")
    with pytest.raises(InputError, match="names no image"):
        train_model(validation="held_out.txt")


def test_atlas_in_the_validation_list_is_rejected():
    with pytest.raises(InputError, match="is the atlas"):
        train_model(atlas=PAIR[0], validation=["s0"])


def test_label_lost_on_the_network_grid_is_reported():
    labels = voxwarp.read_labels("labels/s0.nii.gz")
    data = labels.data.copy()
    data[18, 20] = 999
    save_image(LabelMap(data, labels.grid), Path("labels/s0.nii.gz"))
    with pytest.warns(InputWarning, match="labels .*999 have no voxel"):
        interrupt_training("Without a model", labels="labels", spacing=12.0)


@pytest.mark.parametrize(
    "options",
    [
        {"images": None},
        {"images": np.zeros((3, 8, 8))},
        {"output": None},
        {"steps": 1.5},
        {"steps": "2"},
        {"batch": 2.0},
        {"seed": 0.5},
        {"seed": 2**64},
        {"smoothness": None},
        {"validation": object()},
        {"start_from": 3},
        {"overwrite": "False"},
        {"aligned": "no"},
        {"labels": ["labels"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_train_rejects_wrong_argument_types(options):
    with pytest.raises(InputError):
        train_model(**options)
    assert not Path("cohort.safetensors").exists()


def test_train_accepts_numpy_scalars():
    assert train_model(steps=np.int64(1), validation=np.float32(0), aligned=np.True_).training["settings"]["steps"] == 1

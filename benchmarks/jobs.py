"""The jobs of everything.py. Their paths are relative to the directory that workloads.py fills."""

from typing import NamedTuple

from workloads import PAIR_TITLES


class Job(NamedTuple):
    """One task, as voxwarp's command line, as a Python statement, and as the peers' jobs. Each may be absent."""

    title: str
    command: str = ""
    statement: str = ""
    peer_commands: tuple[str, ...] = ()  # Arguments of peers.py. The likely fastest is first, and limits the others.


def list_jobs(sizes, is_quick):
    """Return all jobs, in an order in which each job's inputs exist."""
    jobs = [
        *_generate_register_jobs(),
        *_generate_apply_jobs(),
        *_generate_measurement_jobs(),
        *_generate_python_jobs(sizes),
        *_generate_study_jobs(sizes),
    ]
    if not is_quick:  # The demo's workload has a fixed size.
        jobs.append(Job("`demo`", "demo -o demo --overwrite"))
    return jobs


def _generate_register_jobs():
    for name in PAIR_TITLES:
        yield _create_register_job(name, output=name)
        if name == "brain":
            for transform in ("rigid", "affine"):
                yield _create_register_job(name, "other", "transform", transform)
        if name in ("brain", "fine"):
            yield _create_register_job(name, "other", "model", "none")


def _create_register_job(pair_name, output, keyword=None, value=None):
    pair = f"{pair_name}_fixed.nii.gz", f"{pair_name}_moving.nii.gz"
    files = " ".join(pair)
    flag = f" --{keyword} {value}" if keyword else ""
    argument = f", {keyword}={value!r}" if keyword else ""
    is_linear = keyword == "transform"
    peer_arguments = f"{files} field.nii {value if is_linear else 'unaligned'}"
    ants = f"register_with_ants {peer_arguments}"
    greedy = f"register_with_greedy {peer_arguments} {2 if pair_name == 'slice' else 3}"
    return Job(
        f"`register{flag}`, {PAIR_TITLES[pair_name]}",
        f"register {files} -o {output} --overwrite{flag}",
        f"register(*{pair}{argument}).save('{output}', overwrite=True)",
        (greedy, ants) if is_linear else (ants, greedy),
    )


def _generate_apply_jobs():
    for name, title in PAIR_TITLES.items():
        peer_jobs = {"resample_with_sitk": "", "resample_with_ants": ""}
        yield _create_apply_job(title, f"{name}_moving.nii.gz", name, peer_jobs)
    peer_jobs = {"resample_with_sitk": "Linear inverse"}
    yield _create_apply_job(PAIR_TITLES["brain"], "brain_fixed.nii.gz", "brain", peer_jobs, inverse=True)
    peer_jobs = {"resample_with_sitk": "LabelLinear", "resample_with_ants": "genericLabel"}
    yield _create_apply_job("2,000 labels", "parcels_moving.nii.gz", "brain", peer_jobs)
    yield _create_apply_job("200 volumes of 90×90×60", "series.nii.gz", "bold", {"resample_with_ants": ""})
    for inverse in (False, True):  # ANTs always maps points from fixed to moving, for which it needs no inverse.
        yield _create_apply_job("a million points", "points.csv", "brain", {"transform_table_with_ants": ""}, inverse)
    yield Job(
        f"`convert --inverse`, {PAIR_TITLES['brain']}",
        "convert brain --inverse -o out.nii.gz --overwrite",
        "convert('brain', 'out.nii.gz', inverse=True, overwrite=True)",
        ("invert_with_sitk brain out.nii.gz",),
    )


def _create_apply_job(title, input_path, result_directory, peer_jobs, inverse=False):
    """Return the job of `apply`. `peer_jobs` has the additional arguments of each peer's job, by its name."""
    output = "out.csv" if input_path.endswith(".csv") else "out.nii.gz"
    flag = " --inverse" if inverse else ""
    return Job(
        f"`apply{flag}`, {title}",
        f"apply {input_path} {result_directory} -o {output} --overwrite{flag}",
        f"apply('{input_path}', '{result_directory}', '{output}', inverse={inverse}, overwrite=True)",
        tuple(f"{name} {input_path} {result_directory} {output} {arguments}" for name, arguments in peer_jobs.items()),
    )


def _generate_measurement_jobs():
    for name in ("crop", "brain", "ct"):
        yield Job(
            f"`jacobian`, {PAIR_TITLES[name]}",
            f"jacobian {name} -o out.nii.gz --overwrite",
            f"write_image(jacobian('{name}'), 'out.nii.gz', overwrite=True)",
            (f"compute_jacobian_with_sitk {name} out.nii.gz",),
        )
    for name, title in (("labels", "135 labels"), ("parcels", "2,000 labels")):
        label_maps = f"{name}_fixed.nii.gz", f"{name}_moving.nii.gz"
        yield Job(
            f"`evaluate`, {title}",
            f"evaluate brain --labels {' '.join(label_maps)}",
            f"evaluate('brain', labels={label_maps})",
            (f"evaluate_with_sitk {' '.join(label_maps)} brain",),
        )


def _generate_python_jobs(sizes):
    yield Job(
        f"`read_image` and `write_image`, {PAIR_TITLES['ct']}",
        statement="write_image(read_image('ct_moving.nii.gz'), 'out.nii.gz', overwrite=True)",
        peer_commands=("copy_with_sitk ct_moving.nii.gz out.nii.gz",),
    )
    yield Job(
        f"`load_result`, {PAIR_TITLES['brain']}",
        statement="load_result('brain')",
        peer_commands=("read_with_sitk brain/moved.nii.gz brain/warp.nii.gz",),
    )
    yield Job("`load_model`", statement="load_model('brain')")
    yield Job(
        "`apply_to_points`, a million",
        statement=f"apply_to_points(default_rng(0).uniform(-60, 60, ({sizes.point_count}, 3)), 'brain')",
        peer_commands=(f"transform_array_with_ants {sizes.point_count} brain",),
    )
    yield Job(
        f"`invert`, {PAIR_TITLES['brain']}",
        statement="result = load_result('brain'); invert(result.transform).on(result.moving_grid)",
        peer_commands=("invert_with_sitk brain",),
    )
    yield Job(
        "`read_labels`, `make_image` and `to_nibabel`, 2,000 labels",
        statement="labels = read_labels('parcels_fixed.nii.gz'); to_nibabel(make_image(labels.data, labels.affine))",
        peer_commands=("read_with_sitk parcels_fixed.nii.gz",),
    )


def _generate_study_jobs(sizes):
    atlas_count = sizes.atlas_count
    atlases = " ".join(f"atlases/images/{index}.nii.gz" for index in range(atlas_count))
    crops = " ".join(f"crops/images/{index}.nii.gz" for index in range(sizes.crop_count))
    yield Job(
        f"`batch`, {atlas_count} brains",
        "batch target.nii.gz atlases/images -o study --overwrite",
        "batch('target.nii.gz', 'atlases/images', 'study', overwrite=True)",
        (f"register_batch_with_ants target.nii.gz {atlases}",),
    )
    yield Job(
        f"`apply --inverse`, labels to those {atlas_count}",
        "apply target_labels.nii.gz study --inverse -o propagated --overwrite",
        "apply_to_study('target_labels.nii.gz', 'study', 'propagated', overwrite=True)",
        ("propagate_labels_with_sitk target_labels.nii.gz study out.nii.gz",),
    )
    yield Job(f"`load_study`, those {atlas_count}", statement="load_study('study')")
    yield Job(
        f"`template`, {atlas_count} brains",
        f"template atlases/images --rounds {sizes.template_round_count} -o template --overwrite",
        f"template('atlases/images', 'template', rounds={sizes.template_round_count}, overwrite=True)",
        (f"build_template_with_ants {atlases}",),
    )
    yield Job(
        f"`segment`, from {atlas_count} brains",
        "segment target.nii.gz --atlases atlases -o out.nii.gz --overwrite",
        "segment('target.nii.gz', 'atlases', 'out.nii.gz', overwrite=True)",
        (f"register_batch_with_ants target.nii.gz {atlases}",),
    )
    yield Job(
        f"`train`, {sizes.step_count} steps on {sizes.crop_count} crops",
        f"train crops/images --steps {sizes.step_count} -o model.safetensors --overwrite",
        f"train('crops/images', 'model.safetensors', steps={sizes.step_count}, overwrite=True)",
        (f"train_with_monai {sizes.step_count} {crops}",),
    )

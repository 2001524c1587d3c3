"""The templates that a user can name in place of a path: `mni152`, which nilearn ships, and those of TemplateFlow."""

from pathlib import Path

import numpy as np

from voxwarp.geometry.grid import MNI152_SPACE, Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine
from voxwarp.io.files import is_reserved_name
from voxwarp.io.images import nifti, templateflow
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.runtime.extras import require_package

TEMPLATE_KEYWORD = "mni152"  # What a user gives in place of a path
TEMPLATE_NAME = "MNI152NLin2009aSym (ICBM 152, T1, 1 mm, brain only)"

_PATH_IN_NILEARN = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"


def is_template(source: object) -> bool:
    """Return whether `source` names a template. An existing file of that name takes precedence."""
    return is_reserved_name(source, TEMPLATE_KEYWORD) or _is_templateflow(source)


def _is_templateflow(source: object) -> bool:
    name = str(source).lower() if isinstance(source, str | Path) else ""
    return name.startswith(templateflow.PREFIX) and is_reserved_name(source, name)


def get_template_keyword(source: object) -> str:
    """Return the spelling of the template `source` that is the same for all its equivalent spellings."""
    return templateflow.fetch_template_files(str(source)).specifier if _is_templateflow(source) else TEMPLATE_KEYWORD


def get_template_name(source: object) -> str:
    """Return the name under which results record the template `source`."""
    return get_template_keyword(source) if _is_templateflow(source) else TEMPLATE_NAME


def is_template_name(name: str | None) -> bool:
    """Return whether the input `name` of a result is that of a template."""
    return name == TEMPLATE_NAME or _is_templateflow(name)


def list_template_files(source: object) -> list[Path]:
    """Return the files that are read for the template `source`, or raise `InputError` if it is unavailable."""
    if _is_templateflow(source):
        files = templateflow.fetch_template_files(str(source))
        return list(filter(None, (files.image_path, files.mask_path)))
    package = require_package("nilearn", TEMPLATE_KEYWORD)  # Importing it would take seconds.
    return [Path(str(package.origin)).parent / _PATH_IN_NILEARN]


def read_template(source: object = TEMPLATE_KEYWORD) -> Image:
    """Return the template `source`. One from TemplateFlow is 0 outside its brain mask, if it has one."""
    if not _is_templateflow(source):
        file = nifti.open_file(list_template_files(source)[0])
        grid = Grid(file.shape, file.affine, space_code=MNI152_SPACE)
        return Image(nifti.read_data(file, TEMPLATE_KEYWORD).astype("f4"), grid, TEMPLATE_NAME)
    files = templateflow.fetch_template_files(str(source))
    image = nifti.open_image(files.image_path, ReadOptions()).read_image()
    array = image.array
    if files.mask_path:
        mask = nifti.open_image(files.mask_path, ReadOptions()).read_image()
        mask = resample(mask, Affine(np.eye(4)), image.grid, "nearest")
        array = np.where(mask.array > 0.5, array, 0)
    return Image.from_array(array, image.grid, files.specifier)

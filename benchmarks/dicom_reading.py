"""The time to read an fMRI series of 5,000 DICOM files, beside dcm2niix, and whether both give the same image.

Both read the files from the page cache and write an uncompressed NIfTI file. dcm2niix must be on PATH.
"""

import argparse
import gzip
import resource
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from processes import run_process, run_python

SLICE_COUNT = 40
FRAME_SHAPE = (64, 64)
ORIENTATION = [1, 0, 0, 0, 0.96, 0.28]
SLICE_STEP_MM = 3 * np.cross(ORIENTATION[:3], ORIENTATION[3:])
SIEMENS_SAMPLE = Path(nib.__file__).parent / "nicom/tests/data/siemens_dwi_0.dcm.gz"
TOSHIBA_SAMPLE = Path(pydicom.__file__).parent / "data/test_files/MR_small.dcm"
# It prints the time without the imports.
CONVERSION_SOURCE = """
import sys, time
from pathlib import Path
from voxwarp.io.images.series import open_series
start = time.perf_counter()
series = open_series(sys.argv[1])
series.write_volumes(series.read_volumes(), Path(sys.argv[2]))
print(time.perf_counter() - start)
"""


def read_sample_headers():
    """Return a short and a long header of real scanners, by their description."""
    with gzip.open(SIEMENS_SAMPLE) as file:
        siemens = pydicom.dcmread(file)
    for tag in (0x0019100A, 0x00191029, 0x00291010, 0x00511016):  # They describe a mosaic.
        del siemens[tag]
    siemens[0x00291020].value = bytes(len(siemens[0x00291020].value))
    return {"Toshiba, 1.5 kB": pydicom.dcmread(TOSHIBA_SAMPLE), "Siemens, 85 kB": siemens}


def write_series(data_set, directory, volume_count):
    """Write a file for each slice, with the attributes that differ between the files of a real series."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    data_set.ImageType = ["ORIGINAL", "PRIMARY", "M"]
    data_set.ImageOrientationPatient = ORIENTATION
    data_set.Rows, data_set.Columns = FRAME_SHAPE
    for index in range(volume_count * SLICE_COUNT):
        volume_index, slice_index = divmod(index, SLICE_COUNT)
        data_set.SOPInstanceUID = data_set.file_meta.MediaStorageSOPInstanceUID = f"1.2.3.{index}"
        data_set.InstanceNumber = index + 1
        data_set.AcquisitionNumber = volume_index + 1
        data_set.AcquisitionTime = data_set.ContentTime = f"12{volume_index // 30:02}{2 * volume_index % 60:02}"
        data_set.ImagePositionPatient = (slice_index * SLICE_STEP_MM).round(4).tolist()
        data_set.SliceLocation = 3 * slice_index
        data_set.PixelData = rng.integers(0, 4096, FRAME_SHAPE, np.uint16).tobytes()
        data_set.save_as(directory / f"{index:05}.dcm")


def measure_fastest_run(run_command, repeat_count):
    """Return the `Measurement` and the CPU seconds of the fastest of several runs."""
    runs = []
    for _ in range(repeat_count):
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        runs.append((run_command(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start))
    return min(runs)


def compare_readers(directory, repeat_count):
    """Return the cells of a table row for the series in `directory`."""
    our_path = directory.with_name("voxwarp.nii")
    peer_path = directory.with_name("dcm2niix.nii")
    peer_command = ["dcm2niix", "-z", "n", "-b", "n", "-w", "1", "-f", peer_path.stem, "-o", peer_path.parent]
    peer, peer_cpu_seconds = measure_fastest_run(lambda: run_process([*peer_command, directory]), repeat_count)
    measurement, cpu_seconds = measure_fastest_run(
        lambda: run_python("-c", CONVERSION_SOURCE, directory, our_path), repeat_count
    )
    actual, expected = (nib.as_closest_canonical(nib.load(path, mmap=False)) for path in (our_path, peer_path))
    return [
        f"{peer.seconds:.2f} ({peer_cpu_seconds:.2f})",
        f"{measurement.seconds:.2f} ({cpu_seconds:.2f})",
        f"{float(measurement.output_lines[-1]):.2f}",
        str(np.array_equal(actual.dataobj, expected.dataobj)),
        f"{np.abs(actual.affine - expected.affine).max():.1e}",
    ]


def main():
    """Print a Markdown table with a row for each header."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=125, help=f"the number of volumes of {SLICE_COUNT} files")
    parser.add_argument("--repeats", type=int, default=3, help="the number of runs, of which the fastest is reported")
    options = parser.parse_args()
    print("| Header | dcm2niix, s (CPU) | voxwarp, s (CPU) | Without imports, s | Equal voxels | Affine error, mm |")
    print("|---" * 6 + "|")
    for description, data_set in read_sample_headers().items():
        with tempfile.TemporaryDirectory() as directory:
            write_series(data_set, series_directory := Path(directory, "dicom"), options.volumes)
            print("|", " | ".join([description, *compare_readers(series_directory, options.repeats)]), "|")


if __name__ == "__main__":
    main()

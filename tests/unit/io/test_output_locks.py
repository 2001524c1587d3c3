"""Output locks, staging directories, and the journal of written files."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from voxwarp import InputError
from voxwarp.io.locks import create_staging_directory, remove_abandoned_files
from voxwarp.io.outputs import OutputJournal, OutputState, claim_output_file


def claim_and_release(output):
    with claim_output_file(output, overwrite=True) as path:
        return path


def test_output_lock_is_reentrant(tmp_path):
    with claim_output_file(tmp_path / "moved.nii", overwrite=False) as path:
        assert claim_and_release(path) == path


def test_output_lock_excludes_another_thread_even_after_reentry(tmp_path):
    with claim_output_file(tmp_path / "moved.nii", overwrite=False) as path, ThreadPoolExecutor(1) as executor:
        claim_and_release(path)
        with pytest.raises(InputError, match="another run is writing"):
            executor.submit(claim_and_release, path).result()


def test_output_lock_leaves_no_file_or_empty_directory(tmp_path):
    claim_and_release(tmp_path / "new/directory/moved.nii")
    assert not list(tmp_path.iterdir())


def test_only_abandoned_staging_directories_are_removed(tmp_path):
    (tmp_path / ".voxwarp-0123456789ab").mkdir()
    (unrelated_directory := tmp_path / ".voxwarp-notes").mkdir()
    with create_staging_directory(tmp_path) as live_directory:
        remove_abandoned_files(tmp_path)
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {live_directory, unrelated_directory}
    assert list(tmp_path.iterdir()) == [unrelated_directory]


def test_staging_directory_of_another_host_is_removed_only_when_old(tmp_path):
    (remote_directory := tmp_path / ".voxwarp-ffffffffffff").mkdir()
    remote_directory.with_suffix(".lock").touch()
    remove_abandoned_files(tmp_path)
    assert remote_directory.exists()
    os.utime(remote_directory, (0, 0))
    remove_abandoned_files(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["absent", "unchanged", "modified", "foreign"])
def test_journal_with_truncated_lines_gives_the_state_of_a_file(tmp_path, name):
    journal_path = tmp_path / "journal"
    for written_name in ("unchanged", "modified"):
        with OutputJournal(tmp_path, journal_path).write_file(written_name) as temporary_path:
            temporary_path.write_text("output")
        with journal_path.open("a") as file:
            file.write('\n{"truncated by a killed ru')
    (tmp_path / "modified").write_text("edited")
    (tmp_path / "foreign").write_text("output")
    assert OutputJournal(tmp_path, journal_path).get_state(name) is OutputState[name.upper()]

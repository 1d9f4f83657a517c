"""Local storage: atomic writes, killed writers, links and the directory lock."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tmlc_dist.errors import ModelError, OutputError, StorageError
from tmlc_dist.support import directory_lock, storage


@contextmanager
def start_writer(directory, preamble=""):
    """Start a subprocess that locks `directory` and blocks in the middle of a write."""
    code = f"""
import os, sys
from tmlc_dist.support import directory_lock, storage
{preamble}
with directory_lock.lock_directory(sys.argv[1]), storage.open_atomic_writer(sys.argv[1] + "/model/weights") as stream:
    stream.write(b"half")
    print(flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        assert writer.stdout.readline()
        yield writer


def list_file_names(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_a_killed_writer_leaves_no_partial_file_and_releases_the_lock_immediately(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 3600)
    with start_writer(tmp_path) as writer:
        with (
            pytest.raises(OutputError, match=f"still going, as process {writer.pid}"),
            directory_lock.lock_directory(str(tmp_path)),
        ):
            pass
        writer.kill()
        os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOWAIT)  # WNOWAIT leaves it a zombie
        assert not list(tmp_path.rglob("*.partial"))
        with directory_lock.lock_directory(str(tmp_path)):
            pass
    assert list_file_names(tmp_path) == []


def test_a_remote_holder_is_detected_by_heartbeat_and_its_partial_files_are_removed(tmp_path, monkeypatch):
    remote_preamble = """
directory_lock.socket.gethostname = lambda: "remote"
directory_lock.HEARTBEAT_SECONDS = 0.02
vars(os).pop("O_TMPFILE", None)
"""
    with start_writer(tmp_path, remote_preamble) as writer:
        monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 1)
        with (
            pytest.raises(OutputError, match=r"still going, as process \d+ on remote"),
            directory_lock.lock_directory(str(tmp_path)),
        ):
            pass
        writer.kill()
    assert list(tmp_path.glob("model/*.partial"))
    (tmp_path / ".notes.partial").write_text("the user's")
    monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 0.02)
    with directory_lock.lock_directory(str(tmp_path)):
        pass
    assert list_file_names(tmp_path) == [".notes.partial"]


def test_a_reused_pid_does_not_hold_the_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_lock, "HEARTBEAT_SECONDS", 0.02)
    with directory_lock.lock_directory(str(tmp_path)):
        holder = json.loads(next(tmp_path.glob(f"{directory_lock.LOCK_FILE_PREFIX}????????")).read_text())
    (tmp_path / f"{directory_lock.LOCK_FILE_PREFIX}old").write_text(json.dumps(holder | {"started": 1.0}))
    with directory_lock.lock_directory(str(tmp_path)):
        assert not (tmp_path / f"{directory_lock.LOCK_FILE_PREFIX}old").exists()


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_a_write_is_atomic_and_uses_the_default_mode(tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    storage.write_bytes(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_atomic_writer(tmp_path / "file") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert list_file_names(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"old"
    (tmp_path / "plain").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_only_the_partial_files_of_the_given_path_are_removed(tmp_path):
    for name in (".a[1].csv.0123abcd.partial", ".b.csv.0123abcd.partial"):
        (tmp_path / name).touch()
    storage.remove_partial_files(tmp_path / "a[1].csv")
    assert list_file_names(tmp_path) == [".b.csv.0123abcd.partial"]


def test_containment_follows_links_and_uris(tmp_path):
    for directory in ("data", "links", "other"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "rows.csv").touch()
    file = tmp_path / "data/rows.csv"
    (tmp_path / "to_file.csv").symlink_to(file)
    (tmp_path / "to_directory").symlink_to(file.parent)
    (tmp_path / "links/part").symlink_to(file.parent)
    (tmp_path / "other/broken").symlink_to(tmp_path / "absent")
    aliases = [file, tmp_path / "to_file.csv", tmp_path / "to_directory/rows.csv", file.as_uri()]
    for output in aliases:
        for data in (*aliases, file.parent, tmp_path / "to_directory", tmp_path / "links"):
            assert storage.is_contained_in(output, data), (output, data)
        assert not storage.is_contained_in(output, tmp_path / "other")


@pytest.mark.parametrize("content", ["[" * 10**6, '{"facts": '], ids=["nested", "truncated"])
def test_invalid_json_is_reported_with_its_path(tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(ModelError, match=r"run\.json is damaged \(invalid JSON"):
        storage.read_json(tmp_path / "run.json")


@pytest.mark.parametrize("code", ["SLOW_DOWN", "SERVICE_UNAVAILABLE", "UNKNOWN (HTTP status 503)"])
def test_throttling_is_recognized_behind_a_decoder_error(code):
    """Uses Arrow's message format, since its retries against a mock server take seconds."""
    with pytest.raises(StorageError, match=r"rows\.npz.*HTTP 503"), storage.translate_errors("s3://bucket/rows.npz"):
        try:
            raise OSError(f"AWS Error {code} during GetObject operation")
        except OSError:
            raise ValueError("File is not a zip file") from None

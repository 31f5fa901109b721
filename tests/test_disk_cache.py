"""Whatever happens to the cache's folder, an entry reads as what was written, or as missing."""

import os
import signal
import subprocess
import sys

import pytest

from fp8ir import Fp8irError, disk_cache

CONTENT = bytes(range(256))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8IR_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("FP8IR_CACHE_MB", raising=False)
    return tmp_path / "cache"


def python(script):
    return subprocess.Popen([sys.executable, "-c", f"from fp8ir import disk_cache\n{script}"])


def test_every_flipped_byte_and_every_truncation_counts_as_missing(folder):
    disk_cache.write("key", CONTENT)
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            entry.write_bytes(damaged)
            assert disk_cache.read("key") is None
    disk_cache.write("key", CONTENT)
    assert disk_cache.read("key") == CONTENT


def test_an_entry_under_anothers_name_counts_as_missing(folder):
    disk_cache.write("one", b"1")
    disk_cache.write("two", b"2")
    first, second = folder.iterdir()
    first.replace(second)
    assert disk_cache.read("one") is disk_cache.read("two") is None


def test_only_the_user_can_read_it_and_what_others_could_write_is_not_read(folder, monkeypatch):
    umask = os.umask(0)
    try:
        disk_cache.write("key", CONTENT)
    finally:
        os.umask(umask)
    [entry] = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    for mode, content in ((0o620, None), (0o602, None), (0o644, CONTENT)):
        entry.chmod(mode)
        assert disk_cache.read("key") == content
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert disk_cache.read("key") is None


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("FP8IR_CACHE_MB", "1")
    folder.mkdir()
    (folder / "notes.entry").write_bytes(bytes(2_000_000))
    for key in "abc":
        disk_cache.write(key, bytes(300_000))
        for file in folder.iterdir():  # a minute passes
            os.utime(file, (0, file.stat().st_mtime - 60))
    assert disk_cache.read("a")
    disk_cache.write("d", bytes(300_000))
    disk_cache.write("too large", bytes(1_000_000))
    assert [key for key in (*"abcd", "too large") if disk_cache.read(key)] == list("acd")
    assert (folder / "notes.entry").stat().st_size == 2_000_000


@pytest.mark.parametrize("limit", ["1GB", "-1", "0.5"])
def test_a_limit_that_is_no_count_is_refused(limit, monkeypatch):
    monkeypatch.setenv("FP8IR_CACHE_MB", limit)
    with pytest.raises(Fp8irError, match=r"FP8IR_CACHE_MB.*whole number"):
        disk_cache.write("key", CONTENT)


def write_past_a_file_size_limit(handler):
    return python(
        "import resource, signal\n"
        f"signal.signal(signal.SIGXFSZ, signal.{handler})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))\n"
        "disk_cache.write('key', bytes(900_000))"
    ).wait()


def test_a_full_disk_leaves_the_old_entry_and_nothing_else(folder):
    disk_cache.write("key", CONTENT)
    assert write_past_a_file_size_limit("SIG_IGN") == 0
    assert disk_cache.read("key") == CONTENT
    assert len(list(folder.iterdir())) == 1


def test_what_a_process_killed_in_mid_write_leaves_is_never_read_and_goes_in_its_turn(folder, monkeypatch):
    assert write_past_a_file_size_limit("SIG_DFL") == -signal.SIGXFSZ
    [partial] = folder.iterdir()
    assert (partial.stat().st_size, disk_cache.read("key")) == (500_000, None)
    monkeypatch.setenv("FP8IR_CACHE_MB", "1")
    disk_cache.write("key", bytes(900_000))
    assert (partial.exists(), disk_cache.read("key")) == (False, bytes(900_000))


def test_a_read_only_disk_is_read_and_not_written(folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    disk_cache.write("old", CONTENT)
    with monkeypatch.context() as read_only:
        for name in ("open", "mkdir", "utime", "unlink", "replace"):
            read_only.setattr(os, name, refuse)
        disk_cache.write("new", CONTENT)
        assert (disk_cache.read("old"), disk_cache.read("new")) == (CONTENT, None)


def test_a_folder_that_cannot_be_made_keeps_nothing(folder):
    folder.write_text("a file")
    disk_cache.write("key", CONTENT)
    assert (disk_cache.read("key"), folder.read_text()) == (None, "a file")


def test_eight_processes_write_read_and_evict_at_once(folder, monkeypatch):
    monkeypatch.setenv("FP8IR_CACHE_MB", "1")
    script = (
        "for turn in range(300):\n"
        "    key, content = str(turn % 12), bytes([turn % 12]) * 100_000\n"
        "    assert disk_cache.read(key) in (None, content)\n"
        "    disk_cache.write(key, content)"
    )
    assert [process.wait() for process in [python(script) for _ in range(8)]] == [0] * 8
    disk_cache.write("last", CONTENT)
    assert 0 < sum(file.stat().st_size for file in folder.iterdir()) <= 1_000_000

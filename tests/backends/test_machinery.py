"""The kernel cache, the threads and what we read of the system."""

import gc
import os
import sys
import threading
import time

import numpy as np
import pytest

from plait.backends.cpu import isa, system
from plait.backends.cpu.backend import CpuBackend
from plait.backends.cpu.kernel_cache import KEPT_VERSIONS, KernelCache
from plait.errors import InputError, UnsupportedError
from plait.graph import ops
from plait.quant.layouts import Q4_K
from tests.backends.ops import random_weights, rows_in, runner

X = np.random.default_rng(0).standard_normal((9, 256), np.float32)
WEIGHT = random_weights(Q4_K, 256, 256, np.random.default_rng(0))[0]


def deep_product(backend):
    x = rows_in(256)
    for _ in range(8):
        x = ops.Activate("tanh", ops.Linear(x, WEIGHT)) + x
    return runner(backend, x)


def run_afresh():
    notes = []
    return runner(CpuBackend(1, notify=notes.append), ops.Activate("tanh", rows_in(256)))(X), notes


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:200] + bytes(64) + b[264:]])
def test_compiling_is_announced_once_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    wanted, notes = run_afresh()
    assert len(notes) == 1
    for path in tmp_path.glob("kernels/*/*"):
        path.write_bytes(damage(path.read_bytes()))
    for announcements in (1, 0):
        found, notes = run_afresh()
        np.testing.assert_array_equal(found, wanted)
        assert len(notes) == announcements


def test_the_cache_keeps_the_versions_used_last_and_nothing_else_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path))
    folders = [tmp_path / "kernels" / name for name in ("notes", *(f"{age:032x}" for age in range(12)))]
    for used, folder in enumerate(folders):
        folder.mkdir(parents=True)
        (folder / "code").touch()
        os.utime(folder, (used, used))
    KernelCache().write("name", b"code")
    assert [folder for folder in folders if folder.exists()] == [folders[0], *folders[1 - KEPT_VERSIONS :]]
    assert KernelCache().read("name") == b"code"


@pytest.mark.parametrize(("size", "taken"), [(2 << 20, False), (3 << 20, True), (5 << 20, True), (6 << 20, False)])
def test_touched_memory_goes_once_to_weights_of_about_its_size(size, taken):
    touched = system.Touched(3 << 20, 5 << 20)
    memory = touched.take(size)
    assert (len(memory) == size and not memory.any()) if taken else memory is None
    assert touched.take(size) is None


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    wanted, _ = run_afresh()
    (tmp_path / "file").touch()
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "file"))
    np.testing.assert_array_equal(run_afresh()[0], wanted)


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_any_number_of_threads_gives_the_same_bits_awake_or_woken(threads):
    wanted, run = deep_product(CpuBackend(1))(X), deep_product(CpuBackend(threads))
    for turn in range(200):
        np.testing.assert_array_equal(run(X[: 1 + turn % 9]), wanted[: 1 + turn % 9])
        time.sleep(0.03 if turn % 50 == 0 else 0)


def test_threads_end_with_their_backend():
    before = set(threading.enumerate())
    run = deep_product(CpuBackend(3))
    run(X)
    started = set(threading.enumerate()) - before
    assert len(started) == 2
    del run
    gc.collect()
    assert not any(thread.is_alive() for thread in started)


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="threads"):
        CpuBackend(0)
    with pytest.raises(UnsupportedError, match=r"'sse9'.*portable"):
        CpuBackend(isa="sse9")
    assert isa.choose(" Portable").name == "portable"


def system_with(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
@pytest.mark.parametrize(
    ("groups", "limits", "threads"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_are_the_least_of_cores_affinity_and_quota(tmp_path, monkeypatch, groups, limits, threads):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    files |= {f"sys/fs/cgroup/{name}": text for name, text in limits.items()} | {"proc/self/cgroup": groups}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert system.default_threads(system_with(tmp_path, files)) == threads
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 11})
    assert system.default_threads(tmp_path) == 1


def test_free_memory_keeps_to_a_containers_limit(tmp_path):
    limits = {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 600\ninactive_file 300"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()} | {"proc/self/cgroup": "0::/"}
    assert system.free_memory(system_with(tmp_path, files)) == 400

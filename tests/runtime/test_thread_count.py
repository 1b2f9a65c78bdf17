"""The default thread count under a CPU quota and inside joblib workers."""

import os

import pytest
from joblib import Parallel, delayed, parallel_config

from nearkin._runtime import parallel
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.parallel import resolve_thread_count


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(parallel, "_read_cpu_quota", lambda: None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_quota_is_read_from_cgroup_files(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert parallel._read_cpu_quota(str(tmp_path)) == expected


def test_quota_limits_all_but_positive_n_jobs(eight_cores, monkeypatch):
    monkeypatch.setattr(parallel, "_read_cpu_quota", lambda: 3)
    assert [resolve_thread_count(n_jobs) for n_jobs in (None, -1, -2, 6)] == [3, 3, 2, 6]


@pytest.mark.parametrize(("limit", "expected"), [("2", 2), ("4,2", 4), ("99", 8), ("0", 8), ("", 8), ("x", 8)])
def test_openmp_limit_applies_only_to_the_default(eight_cores, monkeypatch, limit, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert [resolve_thread_count(n_jobs) for n_jobs in (None, -1, 6)] == [expected, 8, 6]


def test_blas_limit_does_not_change_the_default(eight_cores):
    with limit_blas_threads():
        assert resolve_thread_count(None) == 8


def test_joblib_worker_limit_applies_only_to_the_default():
    with parallel_config("loky", inner_max_num_threads=1):
        thread_counts = Parallel(n_jobs=2)(delayed(resolve_thread_count)(n_jobs) for n_jobs in (None, 2))
    assert thread_counts == [1, resolve_thread_count(2)]

import os

import pytest

from regiontensor.io import resources


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host of 64 cores, whose cgroup settings are the files in the directory that is given."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    for name in "_core_quotas", "_memory_limits":
        monkeypatch.setattr(resources, name, getattr(resources, name).__wrapped__)
    return tmp_path


def test_cores_follow_the_affinity_and_the_ranks_on_the_host(host, monkeypatch):
    assert resources.core_count() == 64
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert resources.core_count() == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))  # the launcher has divided them already
    assert resources.core_count() == 8


@pytest.mark.skipif(not os.path.exists("/proc/self/cgroup"), reason="needs Linux")
@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "550000 100000", "memory.max": "1000000"},
        {
            "cpu/cpu.cfs_quota_us": "550000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_the_limits_of_a_container_are_shared_by_its_ranks(host, monkeypatch, files):
    for name, text in ({"cpu.max": "max 100000", "memory.max": "max"} | files).items():
        (host / name).parent.mkdir(exist_ok=True)
        (host / name).write_text(f"{text}\n")
    assert (resources.core_count(), resources.memory_size()) == (6, 1_000_000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (resources.core_count(), resources.memory_size()) == (3, 500_000)

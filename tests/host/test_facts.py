import os

from pdrouter.host.facts import UNKNOWN, host_facts, processor_ticks


def test_the_hosts_facts_come_from_sysfs(tmp_path, monkeypatch):
    files = {
        "node/node0/cpulist": "0-3",
        "node/node1/cpulist": "4-7",
        "cpu/online": "0-7",
        "cpu/isolated": "7",
        "cpu/cpuidle/current_driver": "intel_idle",
        "cpu/cpu0/cpuidle/state0/name": "POLL",
        "cpu/cpu0/cpuidle/state1/name": "C6",
        "cpu/cpu0/cpuidle/state1/disable": "1",
    }
    for name, value in files.items():
        path = tmp_path / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6}, raising=False)
    facts = host_facts(tmp_path)
    assert facts["topology"] == "node 0: cores 0-3; node 1: cores 4-7"
    assert facts["NUMA placement"] == "cores 4-6, on node 1"
    assert facts["reserved cores"] == "7 isolated by the kernel; 0-3,7 closed to this process"
    assert facts["idle-state policy"] == "driver intel_idle; states enabled POLL"
    assert facts["memory"] == UNKNOWN


def test_idle_ticks_include_waiting_for_disks(tmp_path):
    assert processor_ticks(tmp_path) == (0, 0)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/stat").write_text("cpu 1 2 3 40 50 6 7 8 9 9\ncpu0 1 1 1 1\n")
    assert processor_ticks(tmp_path) == (90, 117)

import os
import subprocess
import sys
import threading

import pytest

from chunkwright.engine.workers import Workers
from chunkwright.system.resources import _quota_cores, default_budget

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {16 * GIB // 1024} kB\n"}
VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/ours\n",
    "sys/fs/cgroup/jobs/memory.max": str(3 * GIB),
    "sys/fs/cgroup/jobs/memory.stat": f"anon {GIB}\nfile {GIB}\n",
    "sys/fs/cgroup/jobs/ours/memory.max": "max\n",
    "sys/fs/cgroup/jobs/ours/cpu.max": "250000 100000\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(4 * GIB),
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "budget", "cores"),
    [({}, 8 * GIB, sys.maxsize), (VERSION_2, GIB, 3), (VERSION_1, 2 * GIB, 1)],
)
def test_defaults_respect_free_memory_and_control_groups(tmp_path, files, budget, cores):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (default_budget(tmp_path), _quota_cores(tmp_path)) == (budget, cores)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has CPU affinity")
def test_threads_respect_cpu_affinity():
    code = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
        "from chunkwright.engine.workers import Workers; print(Workers().threads)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_tasks_run_side_by_side_and_may_start_work_of_their_own():
    workers, meeting = Workers(2), threading.Barrier(2, timeout=20)

    def task(item):
        meeting.wait()
        return sum(workers.map(abs, range(-item, 0)))

    workers.each(task, range(4))
    assert list(workers.map(task, range(6))) == [0, 1, 3, 6, 10, 15]


@pytest.mark.parametrize("run", [Workers(3).each, lambda *a: list(Workers(3).map(*a))])
def test_a_failure_stops_the_rest(run):
    with pytest.raises(ZeroDivisionError):
        run(lambda item: 1 / (item - 5), range(10**12))

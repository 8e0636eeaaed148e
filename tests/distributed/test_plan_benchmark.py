import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and sparse files")
def test_a_rank_of_1024_plans_to_read_only_its_share():
    script = (
        "from benchmarks import plan_deepseek\n"
        "plan_deepseek.JOBS = {256: [(1, 16, 64)]}\n"
        "plan_deepseek.main(['--layers', '4'])"
    )
    root = Path(__file__).parents[2]
    output = subprocess.run([sys.executable, "-c", script], cwd=root, check=True, stdout=subprocess.PIPE, text=True)
    _, experts, ranks, _, held, _, _, excess, _, _ = map(str.strip, output.stdout.splitlines()[2].split("|"))
    assert (experts, ranks, held) == ("256", "1,024", "4")
    assert 1 <= float(excess) <= 1.05

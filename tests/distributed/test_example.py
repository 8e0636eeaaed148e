import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
FORKING_TORCHRUN = """
import torch._dynamo, torch.distributed.fsdp, torch.distributed.run, torch.distributed.tensor.parallel
torch.distributed.run.main()
"""
"""Imports torch once for all ranks."""


@pytest.mark.download
@pytest.mark.parametrize(
    ("example", "ranks"),
    [("load_fsdp_tensor_parallel.py", 6), pytest.param("resynchronise.py", 3, marks=pytest.mark.sweep)],
)
def test_smollm2_in_shards_gives_the_unsharded_logits(published, monkeypatch, tmp_path, example, ranks):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    forking = ["-c", FORKING_TORCHRUN, "--start-method=fork", "--run-path"]
    launcher = forking if sys.platform == "linux" else ["-m", "torch.distributed.run"]
    torchrun = [sys.executable, *launcher, f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, EXAMPLES / example, published("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    print(finished.stdout)
    assert finished.returncode == 0, finished.stderr
    assert "The logits match" in finished.stdout

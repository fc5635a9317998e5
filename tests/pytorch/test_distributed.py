"""Multi-process tests under torchrun, with gloo on the loopback interface."""

import os
import re
import socket
import subprocess
import sys

from ..support.backends import ROOT


def torchrun(world_size, module):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, "-m", module],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def test_example_trains_under_ddp_and_fsdp():
    output = torchrun(2, "examples.distributed")
    for name in "DDP", "FSDP2":
        first, last = re.search(rf"{name}: loss (\S+) -> (\S+)", output).groups()
        assert float(last) < float(first) / 2
    assert "Replicate(): the ranks' masks agree" in output
    assert "Shard(dim=0): the ranks' masks differ" in output


def test_dtensor_inputs_and_gradient_noise():
    torchrun(4, "tests.pytorch.dtensor_checks")

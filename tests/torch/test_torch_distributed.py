"""A model that is sharded over two processes, with gloo on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest

RANK = """
import copy, json, sys, torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import profile

dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
x, plan = torch.randn(5, 32), {"0": ColwiseParallel(), "2": RowwiseParallel()}
sharded = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (2,)), plan)
fast = torch.compile(sharded, backend="bitlathe", fullgraph=True)
with torch.no_grad():
    fast(x)
    with profile() as watched:
        y = fast(x)
    error = (y - whole(x)).abs().max().item()
shard = [*sharded[0].weight.to_local().shape]
print(json.dumps({"error": error, "shard": shard, "operators": [event.name for event in watched.events()]}))
dist.destroy_process_group()
"""


@pytest.mark.sweep
def test_tensor_parallelism_equals_the_whole_model(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    commands = (
        [sys.executable, "-W", "error::RuntimeWarning", "-c", RANK, str(rank), tmp_path / "store"] for rank in (0, 1)
    )
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        reports = [json.loads(rank.communicate(timeout=300)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for report in reports:
        assert report["error"] < 1e-5 and report["shard"] == [32, 32]
        assert any("all_reduce" in name for name in report["operators"])
        assert not {"aten::mm", "aten::addmm", "aten::gelu", "aten::native_layer_norm"} & {*report["operators"]}

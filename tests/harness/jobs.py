"""Jobs small enough to train in seconds, on timm's test backbones."""

import contextlib
import json
import os
import resource
import subprocess
import sys

from apmg_fast.training.settings import make_job

SMALL_MODELS = {
    "apmg_tiny": {"backbone": "test_vit", "height": 64, "width": 32, "layers": 2},
    "mitwa_resnet18": {"backbone": "test_resnet", "height": 64, "width": 32, "part_width": 16},
}
SMALL_TRAINING = {
    "pretrained": False,
    "epochs": 2,
    "identities_per_batch": 3,
    "clips_per_identity": 2,
    "frames": 3,
    "test_frames": 3,
    "padding": 2,
    "device": "cpu",
    "precision": "fp32",
}
COMMAND = [sys.executable, "-m", "apmg_fast"]


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, a write past `size` bytes falls short, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def torchrun(*arguments, status=0):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "apmg_fast"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*launcher, *rendezvous, *map(str, arguments)], capture_output=True, text=True, env=variables, timeout=200
    )
    assert result.returncode == status, result.stderr[-3000:]
    return result.stderr if status else result.stdout


def small_job(data, model="apmg_tiny", **settings):
    return make_job(data, model, **SMALL_MODELS[model] | SMALL_TRAINING | settings)


def small_flags(folder, data, model="apmg_tiny", **settings):
    """The same job as arguments of `train`, through a config file in `folder`."""
    values = SMALL_MODELS[model] | SMALL_TRAINING | settings
    config = folder / "small.toml"
    config.write_text("".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items()))
    return ["--data", str(data), "--model", model, "--config", str(config)]

"""A trained model in use: one clip, the boxes of a frame, and the exported model in other runtimes.

OpenVINO and torchreid, for OSNet's architecture, are no dependencies. Their rows need `pip install --no-deps`.
"""

import functools
import importlib.util
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from apmg_fast import create_model, load
from apmg_fast.models.checkpoint import Checkpoint, save_checkpoint
from apmg_fast.retrieval.boxes import crops
from apmg_fast.retrieval.export import export_onnx, onnx_runtime
from bench.measure import DEVICE, ON_GPU


@pytest.fixture
def checkpoint(tmp_path, smoke):
    def write(name, height):
        small = {"backbone": "test_vit", "layers": 2} if "apmg" in name else {"backbone": "test_resnet"}
        size = {"height": 64, "width": 32} | small if smoke else {"height": height, "width": height // 2}
        save_checkpoint(path := tmp_path / f"{name}-{height}", Checkpoint(create_model(name, False, **size)))
        return path

    return write


def clips_for(embedder, count):
    shape = count, embedder.sampling.test_frames, *embedder.frame_size, 3
    return torch.randint(256, shape, dtype=torch.uint8, device=embedder.device)


def warmed(cases):
    for call in {call for variants in cases.values() for call in variants.values()}:
        call()
    return cases


@pytest.mark.parametrize("name", ["apmg_tiny", "mitwa_resnet18", "mitwa_resnet50"])
@torch.no_grad()
def test_one_clip(measure, checkpoint, name):
    variants = {"reference": {"backend": "reference"}, "float": {}, "int8": {"precision": "int8"}}
    if ON_GPU and "mitwa" in name:
        variants = {"reference": variants["reference"], "default": {}}
    path = checkpoint(name, 256)
    embedders = {variant: load(path, **settings) for variant, settings in variants.items()}
    calls = {variant: functools.partial(embedder, clips_for(embedder, 1)) for variant, embedder in embedders.items()}
    measure.alternating(warmed({f"One clip, {name}": calls}), {}, rounds=7)


def osnet(layout):
    """Its file is run alone: the package around it needs much else."""
    source = next(Path(importlib.util.find_spec("torchreid").origin).parent.rglob("osnet.py"))
    model = runpy.run_path(str(source))["osnet_x1_0"](pretrained=False)
    # Without statistics its activations could fade into slow subnormal numbers.
    torch.optim.swa_utils.update_bn([torch.rand(4, 3, 256, 128)], model)
    model = model.eval().to(DEVICE, memory_format=layout)

    @torch.no_grad()
    def embed(frame, boxes):
        batch = crops(torch.from_numpy(frame).to(DEVICE), boxes, (256, 128)).movedim(-1, 1)
        # A CPU is quicker with a few at a time.
        pieces = (batch.contiguous(memory_format=layout) / 255).split(len(batch) if ON_GPU else 10)
        return torch.nn.functional.normalize(torch.cat([model(piece) for piece in pieces])).cpu().numpy()

    return embed


def test_boxes(measure, checkpoint):
    rng, cases = np.random.default_rng(0), {}
    frame, corners = rng.integers(256, size=(1080, 1920, 3), dtype=np.uint8), rng.integers(800, size=(50, 2))
    boxes = np.hstack([corners, corners + np.array([80, 200])])
    layouts = {"osnet": torch.contiguous_format, "osnet-channels-last": torch.channels_last}
    others = {name: osnet(layout) for name, layout in layouts.items() if importlib.util.find_spec("torchreid")}
    baselines = {n: {v: functools.partial(call, frame, boxes[:n]) for v, call in others.items()} for n in (1, 10, 50)}
    for height in (128, 256):
        path = checkpoint("apmg_tiny", height)
        embedders = {"float": load(path), "int8": load(path, precision="int8")}
        embedders["int8"].embed_boxes(frame, boxes[:4], channels="bgr")  # its first-clips check
        for count, baseline in baselines.items():
            case = f"`embed_boxes`, apmg_tiny at {height} x {height // 2}, {count} box{'es' * (count > 1)}"
            cases[case] = baseline | {
                variant: functools.partial(embedder.embed_boxes, frame, boxes[:count], channels="bgr")
                for variant, embedder in embedders.items()
            }
    measure.alternating(warmed(cases), {})


def in_openvino(path, monkeypatch):
    if importlib.util.find_spec("openvino") is None:
        return None
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # without it, OpenVINO reports no usage
    compiled = importlib.import_module("openvino").Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    return lambda frames: compiled([frames])[0]


@pytest.mark.parametrize(
    ("name", "height", "clips", "precision"),
    [
        ("apmg_tiny", 128, 8, "auto"),
        ("apmg_tiny", 128, 8, "int8"),
        ("apmg_base", 256, 1, "auto"),
        ("apmg_base", 256, 1, "int8"),
        ("mitwa_resnet50", 256, 1, "auto"),
    ],
)
@torch.no_grad()
def test_runtimes(measure, checkpoint, tmp_path, monkeypatch, name, height, clips, precision):
    """Each at its own default: OpenVINO, like this package, uses bf16 if the CPU has it, and ONNX Runtime does not."""
    if importlib.util.find_spec("onnxscript") is None:
        pytest.skip("it needs the extra `onnx`")
    path, exported = checkpoint(name, height), tmp_path / "model.onnx"
    export_onnx(path, exported, precision="int8" if precision == "int8" else "fp32")
    embedder = load(path, device="cpu", precision=precision)
    frames = clips_for(embedder, clips)
    session = onnx_runtime().InferenceSession(exported, providers=["CPUExecutionProvider"])
    calls = {
        "ours": lambda: embedder(frames).numpy(),
        "onnxruntime": lambda: session.run(None, {"frames": frames.numpy()})[0],
    }
    if compiled := in_openvino(exported, monkeypatch):
        calls["openvino"] = lambda: compiled(frames.numpy())
    results = {variant: call() for variant, call in calls.items()}
    cosines = {variant: float((got * results["ours"]).sum(1).min()) for variant, got in results.items()}
    assert min(cosines.values()) > 0.99, cosines
    kind = name + " in int8" * (precision == "int8")
    case = f"Exported {kind} at {height} x {height // 2}, {clips} clip{'s' * (clips > 1)}"
    measure.alternating({case: calls}, {})

"""Export a checkpoint to ONNX, and check the result in ONNX Runtime."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apmg_fast import extras
from apmg_fast.files import replacing
from apmg_fast.models.checkpoint import fingerprint
from apmg_fast.retrieval.embedder import Embedder, load
from apmg_fast.retrieval.evaluation import probe

# The distance between unit embeddings. It leaves room for a few near-ties that sort the other way.
_TOLERANCE = 2e-3


def _inputs(embedder: Embedder, clips: int, with_cameras: bool) -> dict[str, Tensor]:
    config, generator = embedder.model.config, torch.Generator().manual_seed(clips)
    shape = (clips, embedder.sampling.test_frames, config.height, config.width, 3)
    inputs = {"frames": torch.randint(256, shape, dtype=torch.uint8, generator=generator)}
    return inputs | ({"cameras": torch.arange(clips) - 1} if with_cameras else {})


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """The exporter has no translation of a stable sort, but ONNX's TopK is one: ties keep their order."""
    onnx = extras.require("onnxscript", "onnx").opset18
    return onnx.TopK(self, onnx.Constant(value_ints=[self.shape[dim]]), axis=dim, largest=descending, sorted=True)


def export_onnx(checkpoint: Path, out: Path, with_cameras: bool = False, **sampling: object) -> float:
    """Write a model from uint8 `frames` (batch, T, height, width, 3) to unit `embeddings` (batch, D).

    `with_cameras` adds the input `cameras` (batch,), where -1 is neutral. Returns the largest distance
    between its embeddings and PyTorch's, on a batch of another size than the traced one.
    """
    _, _, runtime = (extras.require(module, "onnx") for module in ("onnx", "onnxscript", "onnxruntime"))
    embedder = load(checkpoint, device="cpu", backend="torch", precision="fp32", **sampling)
    probe(embedder)
    if with_cameras and not embedder.has_cameras:
        raise ValueError(f"{checkpoint} has no camera embeddings")
    example, batch = _inputs(embedder, 2, with_cameras), torch.export.Dim("batch")
    with torch.no_grad():
        program = torch.onnx.export(
            embedder,
            tuple(example.values()),
            input_names=list(example),
            output_names=["embeddings"],
            dynamic_shapes=[{0: batch}, {0: torch.export.Dim.DYNAMIC}][: len(example)],
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
            verbose=False,
        )
        trial = _inputs(embedder, 3, with_cameras)
        wanted = embedder(*trial.values()).numpy()
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    program.model.metadata_props.update(
        checkpoint_sha256=fingerprint(checkpoint), cameras=json.dumps(embedder.site.cameras if with_cameras else [])
    )
    with replacing(out) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        session = runtime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        (got,) = session.run(None, {name: tensor.numpy() for name, tensor in trial.items()})
        distance = float(np.linalg.norm(got - wanted, axis=1).max())
        if not distance <= _TOLERANCE:
            raise ValueError(
                f"the exported model's embeddings are {distance:.1e} from PyTorch's, so it was not written"
            )
    return distance

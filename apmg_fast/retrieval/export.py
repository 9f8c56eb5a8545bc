"""Export a checkpoint to ONNX, and check the result in ONNX Runtime."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apmg_fast import extras
from apmg_fast.data import read_dataset
from apmg_fast.data.images import read_frame
from apmg_fast.data.synthetic import write_synthetic
from apmg_fast.files import replacing
from apmg_fast.models.checkpoint import checkpoint_file, fingerprint
from apmg_fast.models.config import APMGConfig
from apmg_fast.outputs import claimed
from apmg_fast.retrieval.embedder import LEAST_INT8_COSINE, Embedder, load
from apmg_fast.retrieval.evaluation import probe
from apmg_fast.retrieval.settings import Export, Sampling
from apmg_fast.settings import require_known

OPSET = 20

# The distance between unit embeddings. In fp32 it leaves room for a few near-ties that sort the other way.
_TOLERANCES = {"fp32": 2e-3, "int8": (2 - 2 * LEAST_INT8_COSINE) ** 0.5}


def onnx_runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports its use to its maker, from the import on
    return extras.require("onnxruntime", "onnx")


def _inputs(embedder: Embedder, with_cameras: bool) -> dict[str, Tensor]:
    """Three clips of a synthetic figure: noise would not show what int8 does to a person."""
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(root := Path(folder, "figure"), train=0, test=1, frames=embedder.sampling.test_frames)
        clips = [[read_frame(t.path(i), *embedder.frame_size) for i in range(len(t))] for t in read_dataset(root).test]
    cameras = {"cameras": torch.arange(len(clips)) - 1} if with_cameras else {}
    return {"frames": torch.from_numpy(np.array(clips))} | cameras


def _stable_sort(self: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """The exporter has no translation of a stable sort, but ONNX's TopK is one: ties keep their order."""
    onnx = extras.require("onnxscript", "onnx").opset18
    return onnx.TopK(self, onnx.Constant(value_ints=[self.shape[dim]]), axis=dim, largest=descending, sorted=True)


def _int8_product(x: Any, levels: Any, steps: Any) -> Any:
    """Runtimes turn this pattern into an integer product."""
    onnx = extras.require("onnxscript", "onnx")
    ops, ir = onnx.opset18, onnx.ir
    step, zero = ops.Constant(value_float=1.0), ops.Constant(value=ir.tensor(np.array(128, np.uint8)))
    zeros = ops.Constant(value=ir.tensor(np.zeros(levels.shape[0], np.int8)))
    left = ops.DequantizeLinear(ops.QuantizeLinear(x, step, zero), step, zero)
    return ops.MatMul(left, ops.DequantizeLinear(ops.Transpose(levels, perm=[1, 0]), steps, zeros, axis=1))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own workings, such as each constant that it did not fold."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore", FutureWarning)
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _exported(embedder: Embedder, inputs: dict[str, Tensor]) -> Any:
    example, batch = {name: tensor[:2] for name, tensor in inputs.items()}, torch.export.Dim("batch")
    translations: dict[Any, Any] = {
        torch.ops.aten.sort.stable: _stable_sort,
        torch.ops.apmg_fast.int8_product.default: _int8_product,
    }
    with _quietly():
        program = torch.onnx.export(
            embedder,
            tuple(example.values()),
            input_names=list(example),
            output_names=["embeddings"],
            opset_version=OPSET,
            dynamic_shapes=[{0: batch}, {0: torch.export.Dim.DYNAMIC}][: len(example)],
            custom_translation_table=translations,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    return program


@torch.no_grad()
def export_onnx(
    checkpoint: Path | str,
    out: Path | str,
    with_cameras: bool = False,
    *,
    precision: str = "fp32",
    overwrite: bool = False,
    **sampling: object,
) -> float:
    """Write a model from uint8 `frames` (batch, T, height, width, 3) to unit `embeddings` (batch, D).

    `with_cameras` adds the input `cameras` (batch,), where -1 is neutral. Returns the largest distance
    between its embeddings and the full model's in PyTorch, on a batch of another size than the traced one.
    """
    checkpoint, out, int8 = Path(checkpoint), Path(out), Export(precision).precision == "int8"
    require_known(sampling, Sampling.names(), "export")
    with claimed(out, [checkpoint, checkpoint_file(checkpoint)], overwrite):
        runtime = onnx_runtime()
        for module in ("onnx", "onnxscript"):
            extras.require(module, "onnx")
        embedder = load(checkpoint, device="cpu", backend="torch", precision="fp32", **sampling)
        probe(embedder)
        if with_cameras and not embedder.has_cameras:
            raise ValueError(f"{checkpoint} has no camera embeddings")
        if int8 and not isinstance(embedder.model.config, APMGConfig):
            raise ValueError(
                f"{embedder.model.name} is exported only in fp32, which ONNX Runtime runs faster than int8"
            )
        trial = _inputs(embedder, with_cameras)
        wanted = embedder(*trial.values()).numpy()
        if int8:  # with fp32 between the products, whatever this CPU would choose
            embedder.model = embedder.model.freeze(int8=True)
        program = _exported(embedder, trial)
        program.model.metadata_props.update(
            checkpoint_sha256=fingerprint(checkpoint),
            cameras=json.dumps(embedder.site.cameras if with_cameras else []),
            precision=precision,
        )
        with replacing(out) as partial:
            partial.write_bytes(program.model_proto.SerializeToString())
            session = runtime.InferenceSession(partial, providers=["CPUExecutionProvider"])
            (got,) = session.run(None, {name: tensor.numpy() for name, tensor in trial.items()})
            distance = float(np.linalg.norm(got - wanted, axis=1).max())
            if not distance <= _TOLERANCES[precision]:
                raise ValueError(
                    f"the exported model's embeddings are {distance:.1e} from PyTorch's in fp32, past the limit of "
                    f"{_TOLERANCES[precision]:.1e} for {precision}, so it was not written"
                )
    return distance

"""The `cuda` backend: hands tensors to the C++ launchers as addresses and shapes."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

try:
    _cuda = importlib.import_module("apmg_fast._cuda")
except ModuleNotFoundError as error:
    raise ImportError(
        "the CUDA extension was not built; put nvcc on PATH or set CUDA_HOME, and install apmg-fast again"
    ) from error

# The order of DType in csrc/call.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int64: 3}

shape_refusal = _cuda.shape_refusal


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    if not torch.cuda.is_available():
        return _cuda.device_refusal(0) or "PyTorch finds no GPU"
    if device.type != "cuda":
        return "it needs tensors on a GPU"
    with torch.cuda.device(device):
        return _cuda.device_refusal(torch.cuda.current_device())


def _launch(kernel: str, tensors: list[Tensor], numbers: list[float]) -> None:
    device = tensors[0].device
    described = [(tensor.data_ptr(), DTYPES[tensor.dtype], tuple(tensor.shape)) for tensor in tensors]
    with torch.cuda.device(device):
        _cuda.launch(kernel, described, numbers, device.index, torch.cuda.current_stream(device).cuda_stream)


def _call(kernel: str, *arguments: Any) -> None:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    _launch(kernel, tensors, [float(number) for number in arguments[len(tensors) :]])


partition = functools.partial(_call, "partition")
softsort_gradient = functools.partial(_call, "softsort_gradient")
score_gradient = functools.partial(_call, "score_gradient")
token_dots = functools.partial(_call, "token_dots")
stripe_softmax = functools.partial(_call, "stripe_softmax")
stripe_softmax_gradient = functools.partial(_call, "stripe_softmax_gradient")
token_sums = functools.partial(_call, "token_sums")
token_gradient = functools.partial(_call, "token_gradient")
cosine_pool = functools.partial(_call, "cosine_pool")
cosine_pool_gradient = functools.partial(_call, "cosine_pool_gradient")

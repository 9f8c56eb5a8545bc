"""Which backend runs a call. `auto` measures: it keeps the fastest of those that prove right on this card."""

from __future__ import annotations

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from apmg_fast.errors import BackendError
from apmg_fast.ops import backends, verdicts
from apmg_fast.ops.arguments import require_choice
from apmg_fast.ops.record import OPS, Op, Signature
from apmg_fast.ops.trial import Trial
from apmg_fast.ops.verdicts import Verdict

_log = logging.getLogger(__name__)

# The kernel backends that `auto` tries on each type of device, beside `torch`.
CANDIDATES = {"cuda": ("triton", "cuda")}

# The verdicts that this process has acted on.
used: dict[Signature, Verdict] = {}


def candidates(call: Signature) -> list[str]:
    able = [name for name in CANDIDATES.get(call.device.type, ()) if backends.refusal(name, call) is None]
    return [variant for name in able for variant in backends.variants(name, call.dtype)]


def _is_alive(device: torch.device) -> bool:
    """A stray access leaves CUDA unusable for the rest of the process."""
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _measure(call: Signature, faults: dict[str, str]) -> Verdict:
    torch.autograd.set_multithreading_enabled(False)  # the GPU's own autograd thread may be the one that waits for this
    trial = Trial(call)
    wanted, passed = trial.results("torch"), ["torch"]
    for variant in candidates(call):
        if variant in faults:
            continue
        if (fault := trial.fault(variant, wanted)) is None:
            passed.append(variant)
            continue
        faults = faults | {variant: fault}
        if not _is_alive(call.device):
            verdicts.write(call, Verdict(str(call), "", {}, faults))
            raise BackendError(f"the {variant} kernel for {call} crashed the GPU: {fault}. The next run leaves it out")
    microseconds = {variant: round(trial.seconds(variant) * 1e6, 1) for variant in passed}
    return Verdict(str(call), min(microseconds, key=microseconds.__getitem__), microseconds, faults)


def verdict_on(call: Signature, stored: Verdict | None = None) -> Verdict:
    """The stored verdict, or else a new one."""
    stored = stored or verdicts.read(call)
    if stored.finished:
        return stored
    _log.warning("trying the kernels for %s, once for this card and these sizes", call.op.name)
    # A fresh thread has none of the caller's grad mode, autocast, checkpoint hooks or tracing.
    with ThreadPoolExecutor(1) as thread:
        return verdicts.write(call, thread.submit(_measure, call, stored.faults).result())


def _automatic(call: Signature) -> str:
    if call not in used:
        if not candidates(call):
            return "torch"
        stored = verdicts.read(call)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing() and not stored.finished:
            return "torch"
        try:
            used[call] = verdict_on(call, stored)
        except torch.OutOfMemoryError:  # says nothing about the kernels, so it is not stored
            used[call] = Verdict(str(call), "torch", {}, {"the kernels": "too little memory was free to try them"})
        for variant, fault in used[call].faults.items():
            warnings.warn(f"auto passes over {variant} for {call}: {fault}", RuntimeWarning, stacklevel=2)
    return used[call].choice


def _named(backend: str, call: Signature) -> str:
    if reason := backends.refusal(backend, call):
        raise BackendError(f"backend {backend!r} cannot run {call.op.name}: {reason}")
    return backend


@torch.compiler.assume_constant_result
def _resolve(requested: str, name: str, sizes: tuple[Any, ...], *rest: Any) -> str:
    op = OPS[name]
    call = Signature(op, op.example._make(sizes), *rest)
    return _automatic(call) if requested == "auto" else _named(requested, call)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked directly, PyTorch 2.11's compiler always says yes."""
    return torch.compiler.is_exporting()


def choose(op: Op, requested: str, sizes: Any, dtype: torch.dtype, *tensors: Tensor | None) -> str:
    """The variant that `op.run` should get for these arguments."""
    require_choice("backend", requested, backends.BACKENDS)
    present = [tensor for tensor in tensors if tensor is not None]
    device = present[0].device
    # An exported program holds only PyTorch's own operators, so that it loads anywhere.
    if requested == "auto" and (device.type not in CANDIDATES or is_exporting()):
        return "torch"
    if requested in ("reference", "torch"):
        return requested
    backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)
    fixed = tuple([size if isinstance(size, tuple) else guard_scalar(size) for size in sizes])
    dtypes = tuple([None if tensor is None else tensor.dtype for tensor in tensors])
    return _resolve(requested, op.name, fixed, device, dtype, dtypes, backward)

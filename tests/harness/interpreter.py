"""Makes Triton's interpreter catch stray addresses and compute bf16 as a GPU does."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def patch(monkeypatch):
    spans = []
    call, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )
    cast = InterpreterBuilder.cast_impl

    def call_with_spans(self, *arguments, **constants):
        tensors = [getattr(argument, "base", argument) for argument in arguments]  # a descriptor has its tensor there
        spans[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if isinstance(t, torch.Tensor)]
        with np.errstate(all="ignore"):
            return call(self, *arguments, **constants)

    def check(pointers, mask):
        """Each row of a tile must lie within one argument."""
        addresses = np.atleast_2d(pointers.data)
        unused = ~np.broadcast_to(mask.data, addresses.shape).astype(bool)
        within = [(((start <= addresses) & (addresses < end)) | unused).all(-1) for start, end in spans]
        assert np.any(within, axis=0).all(), "out-of-bounds access"

    def checked_load(self, pointers, mask, other, *rest, **options):
        check(pointers, mask)
        assert other is not None or mask.data.all(), "a masked load with no `other` is undefined on a GPU"
        return load(self, pointers, mask, other, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest, **options):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest, **options)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, _widen(source), target)
        rounded = torch.tensor(_widen(source).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def even_dot(self, a, b, total, *options):
        """A BLAS sums equal rows in unequal orders, which breaks ties; a GPU does not. In float64 it cannot show."""
        product = _widen(a).data.astype(np.float64) @ _widen(b).data.astype(np.float64)
        return TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    monkeypatch.setattr(GridExecutor, "__call__", call_with_spans)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", even_dot)

"""Triton kernels for apmg-fast. Each launcher fills the output tensors that it is given.

Tensors are contiguous and 32-byte aligned. docs/kernels.md has the contracts.
"""

from apmg_kernels.attention import stripe_softmax, stripe_softmax_gradient, token_dots, token_gradient, token_sums
from apmg_kernels.partition import partition
from apmg_kernels.pooling import cosine_pool, cosine_pool_gradient
from apmg_kernels.softsort import score_gradient, softsort_gradient
from apmg_kernels.support import device_refusal, shape_refusal

__all__ = [
    "cosine_pool",
    "cosine_pool_gradient",
    "device_refusal",
    "partition",
    "score_gradient",
    "shape_refusal",
    "softsort_gradient",
    "stripe_softmax",
    "stripe_softmax_gradient",
    "token_dots",
    "token_gradient",
    "token_sums",
]

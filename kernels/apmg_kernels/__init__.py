"""Triton kernels for apmg-fast. Each launcher fills the output tensors that it is given.

Tensors are contiguous and 32-byte aligned. A launcher with several tile sizes takes the index `tiling`.
docs/kernels.md has the contracts.
"""

from apmg_kernels.add_norm import add_norm, add_norm_gradient
from apmg_kernels.attention import score_tokens, token_dots, token_gradient, token_sums
from apmg_kernels.gelu import gelu_gradient, linear_gelu
from apmg_kernels.int8 import int8_product, round_tokens
from apmg_kernels.launch import tilings
from apmg_kernels.packed_attention import key_gradient, packed_attention, query_gradient
from apmg_kernels.partition import partition, summarise
from apmg_kernels.pooling import cosine_pool, cosine_pool_gradient
from apmg_kernels.softmax import stripe_softmax, stripe_softmax_gradient
from apmg_kernels.softsort import score_gradient, softsort_gradient
from apmg_kernels.support import LEAST_CAPABILITY, SHAPE_REFUSALS, device_refusal

__all__ = [
    "LEAST_CAPABILITY",
    "SHAPE_REFUSALS",
    "add_norm",
    "add_norm_gradient",
    "cosine_pool",
    "cosine_pool_gradient",
    "device_refusal",
    "gelu_gradient",
    "int8_product",
    "key_gradient",
    "linear_gelu",
    "packed_attention",
    "partition",
    "query_gradient",
    "round_tokens",
    "score_gradient",
    "score_tokens",
    "softsort_gradient",
    "stripe_softmax",
    "stripe_softmax_gradient",
    "summarise",
    "tilings",
    "token_dots",
    "token_gradient",
    "token_sums",
]

"""APMG's three operations, computed exactly and with far less work than as written."""

from apmg_fast.errors import BackendError
from apmg_fast.ops import add_norm, int8, mlp, packed_attention  # noqa: F401  (for their records)
from apmg_fast.ops.attention import grouped_attention
from apmg_fast.ops.backends import BACKENDS
from apmg_fast.ops.cap import cap_embed, cap_partition
from apmg_fast.ops.mitwa import mitwa_weights
from apmg_fast.ops.pooling import frame_weights, temporal_cosine_pool

__all__ = [
    "BACKENDS",
    "BackendError",
    "cap_embed",
    "cap_partition",
    "frame_weights",
    "grouped_attention",
    "mitwa_weights",
    "temporal_cosine_pool",
]

"""Tell a sound embedding, which is a unit vector, from a broken one."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_TOLERANCE = 0.01  # of a squared length; it admits vectors that passed through half precision


def unsound(vectors: NDArray[np.float32]) -> NDArray[np.intp]:
    """The rows that are not unit vectors."""
    with np.errstate(all="ignore"):
        return np.flatnonzero(~(np.abs(np.einsum("ij,ij->i", vectors, vectors) - 1) < _TOLERANCE))


def fault(vector: NDArray[np.float32]) -> str:
    if not np.isfinite(vector).all():
        return "holds NaN or infinity"
    return f"has length {np.linalg.norm(vector.astype(np.float64)):.3g}, not 1" if vector.any() else "is all zeros"

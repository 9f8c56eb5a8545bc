"""Distances between features."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_PAIRS = 1_000_000_000


def as_array(value: Any) -> NDArray[Any]:
    """A NumPy view of an array, a list or a tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def unit_rows(features: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Each item's features, joined and scaled to length 1. A zero row stays zero."""
    array = as_array(features)
    if array.ndim < 2 or 0 in array.shape or array.dtype.kind not in "fiu":
        raise ValueError(f"features must be numbers of shape (items, width), got {array.dtype} of shape {array.shape}")
    rows = array.reshape(len(array), -1).astype(dtype)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not np.isfinite(norms).all():
        raise ValueError(f"features of item {np.flatnonzero(~np.isfinite(norms))[0]} hold NaN or infinity")
    rows /= np.where(norms > 0, norms, 1)[:, None]
    return rows


def require_pairs(queries: int, gallery: int, advice: str = "use fewer queries at a time") -> None:
    if queries * gallery > MAX_PAIRS:
        raise ValueError(
            f"{queries:,} queries x {gallery:,} gallery items is past the limit of {MAX_PAIRS:,} pairs; {advice}"
        )


def unit_pair(query: Any, gallery: Any, dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """`unit_rows` of both sides of a distance matrix that must fit in memory."""
    require_pairs(len(query), len(gallery))
    query, gallery = unit_rows(query, dtype), unit_rows(gallery, dtype)
    if query.shape[1] != gallery.shape[1]:
        raise ValueError(f"query features are {query.shape[1]} wide but gallery features {gallery.shape[1]}")
    return query, gallery


def cosine_distances(query: Any, gallery: Any) -> NDArray[np.float64]:
    """1 - cosine, in float64. It ranks as the Euclidean distance of L2-normalised features does."""
    return unit_distances(*unit_pair(query, gallery, np.float64))


def unit_distances(query: NDArray[Any], gallery: NDArray[Any]) -> NDArray[Any]:
    distances = query @ gallery.T
    return np.subtract(1, distances, out=distances)

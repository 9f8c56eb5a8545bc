"""Distances, CMC and mAP, and re-ranking, on NumPy arrays or tensors from any model."""

from apmg_fast.metrics.distances import cosine_distances
from apmg_fast.metrics.ranking import Scores, evaluate
from apmg_fast.metrics.reranking import rerank

__all__ = ["Scores", "cosine_distances", "evaluate", "rerank"]

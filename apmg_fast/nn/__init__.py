"""Modules that can be put into any timm vision transformer."""

from apmg_fast.nn.cap import CAPEmbed, UnsortedEmbed
from apmg_fast.nn.granularity import MultiGranularityHead
from apmg_fast.nn.layers import FastBlocks, accelerate
from apmg_fast.nn.loss import ReIDLoss
from apmg_fast.nn.pooling import TemporalCosinePool, TemporalMeanPool

__all__ = [
    "CAPEmbed",
    "FastBlocks",
    "MultiGranularityHead",
    "ReIDLoss",
    "TemporalCosinePool",
    "TemporalMeanPool",
    "UnsortedEmbed",
    "accelerate",
]

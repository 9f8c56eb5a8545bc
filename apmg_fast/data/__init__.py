"""Tracklets: reading them from disk, sampling clips and augmenting them."""

from apmg_fast.data.reading.layouts import read_dataset
from apmg_fast.data.records import Dataset, Tracklet

__all__ = ["Dataset", "Tracklet", "read_dataset"]

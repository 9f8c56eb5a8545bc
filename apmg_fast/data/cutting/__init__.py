"""Cut videos into tracklets along a tracker's boxes."""

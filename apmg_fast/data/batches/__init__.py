"""Sample clips from tracklets, and decode them in batches."""

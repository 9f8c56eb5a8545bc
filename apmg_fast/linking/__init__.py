"""One number for each person across cameras, learned from a tracker's output with no labels."""

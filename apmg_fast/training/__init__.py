"""Recipes, the training loop, run folders and series of runs."""

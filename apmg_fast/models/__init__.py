"""APMG and FSE + MI-TWA, their settings and their checkpoints."""

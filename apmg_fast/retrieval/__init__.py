"""Use a trained model: embed, evaluate, search, report and export."""

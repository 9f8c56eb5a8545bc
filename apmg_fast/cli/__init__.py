"""The apmg-fast command."""

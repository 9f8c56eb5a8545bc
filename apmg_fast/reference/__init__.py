"""The papers' equations as written: the oracle for tests and the baseline for benchmarks."""

"""Measurements, each run as `python -m benchmarks.NAME`. docs/performance.md has the figures."""

import os

# Both sides of every comparison get one thread per process. This must precede NumPy's import.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

"""Measurements that take minutes. Run each with `python -m benchmarks.NAME` from the repository root."""

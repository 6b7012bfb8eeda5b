"""The kernels, written in `native.language`. `graph/ops.py` defines what each computes; `parts` has shared code."""

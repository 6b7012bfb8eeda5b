"""Code that is inlined into several kernels."""

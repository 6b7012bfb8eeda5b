"""WGSL kernels, shipped in the wheel as wavo.shaders."""

"""The WGSL kernels: one to a file, with shared `parts/`, and a decoder for each tensor type in `weights/`.

`backends/webgpu/shader.py` describes their directives. A kernel binds its result as `out`, and at most 8 buffers.

Drivers get some things wrong, so no shader relies on zeroed workgroup memory or writes a vector at a dynamic index.
Shaders clamp `tanh`, use finite sentinels, find NaN by its bits, and take RoPE's angles from the host.

A software adapter proves only that they are right: it punishes the barriers and shared tiles that real GPUs reward.
"""

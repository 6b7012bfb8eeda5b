"""What runs in the GPU's own process: all that touches wgpu, and nothing that imports NumPy.

wgpu aborts its process when a device is lost, and a driver may crash or hang. The caller's process survives that.
"""

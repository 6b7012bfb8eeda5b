"""Asks Vulkan and CUDA for their GPUs' UUIDs, which wgpu does not give. Each numbers the cards in its own way."""

import ctypes
import sys
from ctypes import byref, c_char, c_int, c_uint32, c_void_p

_VULKAN, _CUDA = ("vulkan-1.dll", "nvcuda.dll") if sys.platform == "win32" else ("libvulkan.so.1", "libcuda.so.1")
_VULKAN_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO, _INSTANCE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004  # types of structure
_MOST_DEVICES = 64
_Uuid = ctypes.c_ubyte * 16
_HEAD = ("type", c_uint32), ("next", c_void_p)


class _Application(ctypes.Structure):
    _fields_ = (*_HEAD, ("names", c_void_p * 3), ("engine_version", c_uint32), ("api", c_uint32))


class _Instance(ctypes.Structure):
    _fields_ = (*_HEAD, ("flags", c_uint32), ("application", c_void_p), ("layers_and_extensions", c_void_p * 4))


class _Ids(ctypes.Structure):
    _fields_ = (*_HEAD, ("device", _Uuid), ("rest", c_char * 32))


class _Properties(ctypes.Structure):
    _fields_ = (*_HEAD, ("numbers", c_uint32 * 5), ("name", c_char * 256), ("rest", c_char * 1024))


def vulkan_devices() -> list[tuple[str, str]]:
    """The name and UUID of each device, in the loader's order, which is wgpu's too. Empty if Vulkan cannot say."""
    try:
        vulkan = ctypes.CDLL(_VULKAN)
        describe = vulkan.vkGetPhysicalDeviceProperties2
    except (OSError, AttributeError):
        return []
    application = _Application(_APPLICATION_INFO, api=_VULKAN_1_1)
    instance = c_void_p()
    wanted = _Instance(_INSTANCE_INFO, application=ctypes.addressof(application))
    if vulkan.vkCreateInstance(byref(wanted), None, byref(instance)):  # here and below, any result but 0 is a failure
        return []
    count = c_uint32(_MOST_DEVICES)
    devices = (c_void_p * _MOST_DEVICES)()
    found = []
    for device in [] if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), devices) else devices[: count.value]:
        ids = _Ids(_ID_PROPERTIES)
        properties = _Properties(_PROPERTIES_2, ctypes.addressof(ids))
        describe(c_void_p(device), byref(properties))
        found.append((properties.name.decode(errors="replace"), bytes(ids.device).hex()))
    vulkan.vkDestroyInstance(instance, None)
    return found


def cuda_devices() -> list[str] | None:
    """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES leaves, or None if CUDA's driver is absent or fails."""
    try:
        cuda = ctypes.CDLL(_CUDA)
    except OSError:
        return None
    count = c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)):
        return None
    found = []
    for ordinal in range(count.value):
        device, uuid = c_int(), _Uuid()
        if cuda.cuDeviceGet(byref(device), ordinal) or cuda.cuDeviceGetUuid(byref(uuid), device):
            return None
        found.append(bytes(uuid).hex())
    return found

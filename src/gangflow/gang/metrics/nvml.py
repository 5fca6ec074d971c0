"""Reads the use, memory and temperature of GPUs through NVML, the driver's library that `nvidia-smi` is built on.

It makes no CUDA context, and so takes none of a GPU's memory. Every call blocks, and may hang on a faulty GPU.
"""

import ctypes
import functools
from typing import NamedTuple

from gangflow.core import debug

_LIBRARY = "libnvidia-ml.so.1"
_SUCCESS = 0
_TEMPERATURE_GPU = 0
_UUID_BYTES = 96


class _Utilization(ctypes.Structure):
    _fields_ = (("gpu", ctypes.c_uint), ("memory", ctypes.c_uint))


class _Memory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


class Reading(NamedTuple):
    """A GPU's state. None stands for what it does not tell, as one that MIG has divided does not tell its use."""

    use: int | None  # the percentage of the last second or less in which a kernel ran
    memory: int | None  # bytes in use
    temperature: int | None  # degrees Celsius


class Gpu:
    """One GPU."""

    def __init__(self, library: ctypes.CDLL, index: int, handle: ctypes.c_void_p) -> None:
        self._library = library
        self._handle = handle
        self.index = index
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        library.nvmlDeviceGetUUID(handle, uuid, _UUID_BYTES)
        self.uuid = uuid.value.decode(errors="replace")

    def read(self) -> Reading:
        rates = _Utilization()
        memory = _Memory()
        degrees = ctypes.c_uint()
        return Reading(
            rates.gpu if self._call("nvmlDeviceGetUtilizationRates", ctypes.byref(rates)) else None,
            memory.used if self._call("nvmlDeviceGetMemoryInfo", ctypes.byref(memory)) else None,
            degrees.value if self._call("nvmlDeviceGetTemperature", _TEMPERATURE_GPU, ctypes.byref(degrees)) else None,
        )

    def _call(self, name: str, *arguments: object) -> bool:
        function = getattr(self._library, name, None)  # NVIDIA deprecates some as it adds new versions of them
        return function is not None and function(self._handle, *arguments) == _SUCCESS


def visible(devices: str | None) -> list[Gpu]:
    """Return the GPUs that this value of `CUDA_VISIBLE_DEVICES` names. As for CUDA, an unknown one ends the list."""
    if devices is None:
        return _all()
    chosen = []
    for word in map(str.strip, devices.split(",")):
        named = [gpu for gpu in _all() if word == str(gpu.index) or (word[:4] == "GPU-" and gpu.uuid.startswith(word))]
        if len(named) != 1:
            break
        chosen += named
    return chosen


@functools.cache
def _all() -> list[Gpu]:
    try:
        library = ctypes.CDLL(_LIBRARY)
        code = library.nvmlInit_v2()
    except (OSError, AttributeError) as error:
        debug.log("the GPUs are not sampled: %s", error)
        return []
    count = ctypes.c_uint()
    if code != _SUCCESS or library.nvmlDeviceGetCount_v2(ctypes.byref(count)) != _SUCCESS:
        debug.log("the GPUs are not sampled: nvmlInit returns %d", code)
        return []
    gpus = []
    for index in range(count.value):
        handle = ctypes.c_void_p()
        if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == _SUCCESS:
            gpus.append(Gpu(library, index, handle))
    return gpus

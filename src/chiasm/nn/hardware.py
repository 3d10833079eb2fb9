"""Which device to use, and in what precision."""

import ctypes
import os
import platform
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from chiasm.config import HardwareSettings
from chiasm.errors import SettingsError, first_line


@dataclass(frozen=True)
class Hardware:
    """Weights stay in fp32; `dtype` is what matrix products run in.

    With `int8`, large stacks may run in that instead, in inference only: see `nn/trial.py`.
    """

    device: torch.device
    dtype: torch.dtype
    int8: bool = False

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def synchronize(self) -> None:
        """Wait for queued work, before reading a clock."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        threads = f" ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else ""
        return f"{self.device}{threads}, {self.precision}"


def choose_hardware(settings: HardwareSettings) -> Hardware:
    asked = settings.precision
    device = _choose_device("cpu" if (asked, settings.device) == ("int8", "auto") else settings.device)
    bf16 = asked == "bf16" or (asked != "fp32" and has_native_bf16(device))
    int8 = asked in ("auto", "int8") and _has_fast_int8(device)
    if asked == "int8" and not int8:
        raise SettingsError(
            "--precision int8 needs the device cpu, x86-64 with AVX2, and the openvino package."
        )
    if device.type == "cpu":
        keep_freed_memory()
    return Hardware(device, torch.bfloat16 if bf16 else torch.float32, int8)


def full_precision(like: torch.Tensor) -> torch.autocast:
    """For scores that get ranked: bf16 has too few digits, and would tie them."""
    return torch.autocast(like.device.type, enabled=False)


def product_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks, unless the user has tuned it.

    By default each large tensor is mapped afresh, and touching new pages costs more than most
    element-wise operations on them.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
    # oneDNN keeps a kernel for each shape that it meets. Scattered over the heap, a thousand of them
    # leave no gap that a large tensor fits, and memory doubles. It reads these at its first use.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise SettingsError(f"Cannot use --device {name}: {first_line(error)}") from None


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _has_fast_int8(device: torch.device) -> bool:
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_vectors and find_spec("openvino") is not None

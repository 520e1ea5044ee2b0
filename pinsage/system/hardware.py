"""The device, the thread count and the memory allocator that a job uses."""

import ctypes
import os
import platform
import sys

import torch

from pinsage.system.console import InputError

# Parameter numbers of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MMAP_THRESHOLD_BYTES = 1 << 25  # the most that glibc accepts


def find_device(name: str) -> torch.device:
    """Return the device `name`, which is "cpu", "cuda" or "cuda:N", and make a GPU the current one.

    Under `torchrun`, the process's local rank is added to N.
    """
    if name == "cpu":
        return torch.device(name)
    device_type, separator, index_text = name.partition(":")
    if device_type != "cuda" or (separator and not index_text.isdecimal()):
        raise InputError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    if not torch.cuda.is_available():
        raise InputError(f"--device {name}: PyTorch finds no CUDA GPU here; use --device cpu")
    index = int(index_text or 0) + int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"--device {name}: this process needs GPU {index}, and PyTorch finds only "
            f"{torch.cuda.device_count()}, numbered from 0; use one of those, or --device cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def get_openmp_thread_count() -> int:
    """Return the thread count for a library that bundles OpenMP, such as `sparse_dot_topn`.

    On macOS, that library and torch each load their own copy of the runtime, and two copies that
    both start threads can crash or hang. With one thread, the library's copy starts none.
    """
    return 1 if sys.platform == "darwin" else torch.get_num_threads()


def configure_malloc(trim_threshold_bytes: int = 1 << 30) -> None:
    """Make glibc keep up to `trim_threshold_bytes` of freed memory, and release what is free now.

    This avoids page faults on every training step. It affects the whole process, so only a
    script's `main` calls it. It is a no-op without glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, trim_threshold_bytes)
    libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
    release_free_memory()


def release_free_memory() -> None:
    """Return the heap's free pages to the operating system, with no change to glibc's settings."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

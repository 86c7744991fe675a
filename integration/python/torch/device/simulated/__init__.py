"""A simulated accelerator for PyTorch, called "sim". Importing this builds and installs it.

This module is also the device's own, as `torch.cuda` is CUDA's.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension


def build():
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.h"), *here.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + os.fsencode(torch.__file__))
    library = here / "__pycache__" / f"{torch.__version__}-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        # conda-forge keeps the headers in the environment's own folder.
        includes = [*cpp_extension.include_paths(), Path(sys.prefix, "include")]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", here / "device.cpp"]
        command += [f"-isystem{path}" for path in includes]
        command += [f"-L{path}" for path in cpp_extension.library_paths()]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", unfinished], check=True)
        unfinished.rename(library)
    return library


def _counter(name):
    return ctypes.CFUNCTYPE(ctypes.c_size_t)((name, _library))


torch.utils.rename_privateuse1_backend("sim")
_library = ctypes.CDLL(build())
_library.install()

set_lateness = _library.set_lateness
set_stalled = _library.set_stalled
reset_peak_memory_stats = _library.reset_peak_memory_stats
memory_allocated = _counter("memory_allocated")
max_memory_allocated = _counter("max_memory_allocated")
pinned_bytes = _counter("pinned_bytes")
pageable_bytes_copied = _counter("pageable_bytes_copied")

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


@contextlib.contextmanager
def stream(stream):
    before = current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


def device_count():
    return 2


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    """Random numbers come from the CPU's generator."""


torch._register_device_module("sim", sys.modules[__name__])

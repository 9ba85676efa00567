"""Builds and loads runtime.cpp, once for each version of it and of torch."""

import ctypes
import fcntl
import subprocess
import sys
import zlib
from pathlib import Path

import torch

OFF_HOST = 1 << 62


def _build():
    source, root = Path(__file__).with_name("runtime.cpp"), Path(torch.__file__).parent
    library = Path(sys.prefix, f"standin-{torch.__version__}-{zlib.crc32(source.read_bytes()):x}.so")
    with source.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", source, *flags, "-o", library], check=True)
    return library


runtime = ctypes.PyDLL(_build())

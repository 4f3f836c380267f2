"""Where the kernel refuses no write, keep out the compiled code whose writes Python cannot redirect."""

from __future__ import annotations

import errno
import mmap
import os
import re
import struct
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import Keeper
from preflight._system.containment.holds import ALLOW_WRITES, HeldBack, Hold, hold

# These write no file, or do so through Python, or through the calls that are redirected or refused.
_KNOWN = {
    *("torch", "functorch", "torchvision", "torchaudio", "torchcodec", "triton", "cuda", "bitsandbytes", "optree"),
    *("numpy", "scipy", "pandas", "sklearn", "skimage", "numba", "llvmlite", "pyarrow", "h5py", "lmdb", "psutil"),
    *("PIL", "cv2", "matplotlib", "contourpy", "kiwisolver", "pycocotools", "simsimd", "stringzilla", "_cffi_backend"),
    *("safetensors", "tokenizers", "sentencepiece", "tiktoken", "regex", "hf_xet", "xxhash", "zstandard", "brotli"),
    *("yaml", "google", "pydantic_core", "rpds", "orjson", "jiter", "msgspec", "cryptography", "aiohttp", "ml_dtypes"),
    "kernels",
}
_WRITING_STANDARD_MODULES = ("_dbm", "_gdbm")
# Any other extension module is searched for the C and C++ calls that change files or connect, and for other libraries.
_WRITING_CALLS = r"f?open(at)?(64)?|creat(64)?|rename(at)?|unlink(at)?|mkdir(at)?|remove|truncate(64)?|connect|system"
_WRITING_SYMBOL = re.compile(rf"\0_?(dl)?({_WRITING_CALLS})\0|basic_(o?fstream|filebuf)".encode())
_LIBRARY = re.compile(rb"[\0/]lib([\w+.-]+?)\.(?:so[.\d]*|dylib)(?=\0)")
_PLAIN_LIBRARY = re.compile(rb"(c|m|dl|rt|pthread|z|(std)?c\+\+|gcc_s|g?omp|System)([-.].*)?|(python|c10|torch|cuda).*")
_ELF, _SECTIONS_AT, _DYNAMIC_SYMBOLS = b"\x7fELF\x02\x01", 0x28, 11  # from elf.h

_REFUSED_CALLS = {
    "sentencepiece": ("SentencePieceTrainer.train", "SentencePieceTrainer.Train"),
    "pyarrow.dataset": ("write_dataset",),
}


def install(keeper: Keeper) -> None:
    def held(what: str) -> Hold:
        return hold(keeper, f"{what}, whose writes cannot be contained here", ALLOW_WRITES)

    def load(real: Any, /, loader: Any, spec: ModuleSpec) -> Any:
        if may_write(spec.name, str(spec.origin)):
            raise ImportError(str(held(spec.name)), name=spec.name)
        return real(loader, spec)

    def refuse(real: Any, /, *args: Any, **kwargs: Any) -> None:
        raise HeldBack(errno.EACCES, str(held(getattr(real, "__qualname__", "a library"))))

    def open_lmdb(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if kwargs.get("readonly") else refuse(real)

    def look_up(real: Any, /, library: Any, name: Any) -> Any:
        return refuse(real) if re.fullmatch(_WRITING_CALLS, str(name)) else real(library, name)

    stand_ins.wrap_on_import("importlib.machinery", {"ExtensionFileLoader.create_module": load})
    stand_ins.wrap_on_import("ctypes", {"CDLL.__getitem__": look_up})
    stand_ins.wrap_on_import("lmdb", {"open": open_lmdb, "Environment": open_lmdb})
    for module, names in _REFUSED_CALLS.items():
        stand_ins.wrap_on_import(module, dict.fromkeys(names, refuse))


def may_write(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in _KNOWN:
        return package in _WRITING_STANDARD_MODULES
    if not os.path.isfile(file):
        return False
    with open(file, "rb") as binary, mmap.mmap(binary.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = _linked_names(content)
    return bool(_WRITING_SYMBOL.search(names)) or not all(map(_PLAIN_LIBRARY.fullmatch, _LIBRARY.findall(names)))


def _linked_names(binary: mmap.mmap) -> bytes:
    """Return the names that a 64-bit ELF file links by, or all of a file of another format."""
    if binary[:6] == _ELF:
        start, size, count = struct.unpack_from("<Q10xHH", binary, _SECTIONS_AT)
        sections = [struct.unpack_from("<4xI16xQQI", binary, start + number * size) for number in range(count)]
        for _, offset, length, _ in (sections[link] for kind, _, _, link in sections if kind == _DYNAMIC_SYMBOLS):
            return binary[offset : offset + length]
    return binary[:]

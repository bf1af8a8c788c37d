"""The disk cache for compiled kernels. This uses Numba's private API.

Numba's own cache does not notice a change in a callee or constant from another file, refuses a
read-only installation, and has an index file that concurrent processes can corrupt. It also imports
the whole compiler, and SciPy, only to load machine code.

Here an entry is valid while the kernel's bytecode and all that it refers to are unchanged. The
references are followed through the loaded objects, as Numba follows them, so neither file names
nor the style of an import matter.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, runtime, serialize
from numba.misc.appdirs import AppDirs

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_PACKAGE_NAME = __name__.partition(".")[0]
_DIGEST_SIZE = hashlib.sha256().digest_size


def compute_fingerprint(kernel: Any) -> bytes:
    """Hash `kernel` with the functions and constants that it uses, directly or not."""
    return hashlib.sha256(repr(list(_describe_value(kernel, (), set()))).encode()).digest()


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """One file for each kernel and signature, replaced atomically."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, context: Any) -> Any:
        file_name = self._format_file_name(signature, context.codegen())
        for cache_directory in _list_cache_directories():
            try:
                content = (cache_directory / file_name).read_bytes()
            except OSError:
                continue
            checksum, payload = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
            if checksum == self._compute_checksum(payload):
                runtime.rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        _announce_compilation()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that are valid only in this process
            return
        file_name = self._format_file_name(signature, result.codegen)
        payload = serialize.dumps(result._reduce())
        for cache_directory in _list_cache_directories():
            temporary_path = cache_directory / f"{uuid.uuid4().hex}.tmp"
            try:
                cache_directory.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(self._compute_checksum(payload) + payload)
                temporary_path.replace(cache_directory / file_name)
            except OSError:
                with contextlib.suppress(OSError):
                    temporary_path.unlink()
            else:
                return

    def _format_file_name(self, signature: Any, codegen: Any) -> str:
        function = self._dispatcher.py_func
        versions = sys.version, numba.__version__, np.__version__
        key = str(signature), codegen.magic_tuple(), versions, numba.config.BOUNDSCHECK
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return f"{function.__module__}.{function.__name__}-{key_hash}.kernel"

    def _compute_checksum(self, payload: bytes) -> bytes:
        """The checksum differs if the file is corrupt or the kernel or compiler has changed."""
        fingerprint = _hash_compiler_source() + compute_fingerprint(self._dispatcher)
        return hashlib.sha256(fingerprint + payload).digest()


def _describe_value(value: Any, names: tuple[str, ...], visited: set[Any]) -> Iterator[object]:
    """Yield plain values that determine how Numba compiles a reference to `value`.

    `names` are the names in the referring code, and so the attributes that it can read from a
    module. `visited` holds what is already described.
    """
    if isinstance(value, numba.core.dispatcher.Dispatcher):
        yield sorted(value.targetoptions.items())
        yield from _describe_function(value.py_func, visited)
    elif isinstance(value, ModuleType):
        yield value.__name__
        if _is_in_package(value.__name__) and (value, names) not in visited:
            visited.add((value, names))
            yield from _describe_names(vars(value), names, visited)
    elif isinstance(value, FunctionType | type):
        yield value.__module__, value.__qualname__
        # The code generator of an intrinsic or overload is elsewhere in the file that defines it.
        if _is_in_package(value.__module__):
            yield _hash_source_file(inspect.getfile(value))
            if isinstance(value, FunctionType):
                yield from _describe_function(value, visited)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable
        yield from _describe_value(value.co_consts, names, visited)
    elif isinstance(value, tuple):
        yield getattr(value, "_fields", len(value))
        for item in value:
            yield from _describe_value(item, names, visited)
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, value.tobytes()
    else:
        yield sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _describe_function(function: FunctionType, visited: set[Any]) -> Iterator[object]:
    yield function.__module__, function.__qualname__
    if function not in visited:
        visited.add(function)
        names = _collect_names(function.__code__)
        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        definition = function.__code__, function.__defaults__, closure
        yield from _describe_value(definition, names, visited)
        yield from _describe_names(function.__globals__, names, visited)


def _describe_names(
    namespace: dict[str, Any], names: tuple[str, ...], visited: set[Any]
) -> Iterator[object]:
    for name in names:
        if name in namespace:
            yield from _describe_value(namespace[name], names, visited)


def _collect_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sum(map(_collect_names, nested), code.co_names)


def _is_in_package(module_name: str) -> bool:
    return module_name.partition(".")[0] == _PACKAGE_NAME


@functools.cache
def _hash_source_file(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


@functools.cache
def _hash_compiler_source() -> bytes:
    return b"".join(map(_hash_source_file, sorted(map(str, Path(__file__).parent.glob("*.py")))))


@functools.cache
def _list_cache_directories() -> list[Path]:
    """Return the directories in order of preference. None is shared, since entries are code."""
    installation_hash = hashlib.sha256(os.fsencode(_PACKAGE_DIRECTORY)).hexdigest()[:16]
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / f"{_PACKAGE_NAME}-{installation_hash}"]
    user_directory = Path(AppDirs(_PACKAGE_NAME, appauthor=False).user_cache_dir)
    fallback = [user_directory / installation_hash] if user_directory.is_absolute() else []
    return [_PACKAGE_DIRECTORY / "__pycache__", *fallback]


@functools.cache
def _announce_compilation() -> None:
    print("streamiforest: compiling kernels on first use; they are cached", file=sys.stderr)

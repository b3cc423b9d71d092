"""Compiled kernels on disk, each in a file that is named after all that its code depends on.

Numba's own cache numbers its files through an index that has no lock, so two processes that compile at once
can leave one signature pointing at another's code. It also watches only the kernel's own source file.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps

from shardsage.storage.disk import drafted

_CONSTANTS = (int, float, str, bytes, tuple, np.generic)


class KernelCache(NullCache):
    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._format = CompileResultCacheImpl(dispatcher.py_func)

    @property
    def cache_path(self) -> str:
        return self._format.locator.get_cache_path()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            compiled = pickle.loads(self._path(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # missing, or cut short by a power failure
            return None
        return self._format.rebuild(context, compiled)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._format.check_cachable(compiled):
            path = self._path(signature, compiled.codegen)
            with suppress(OSError), drafted(str(path)) as draft:  # on a full disk, the next process compiles
                Path(draft).write_bytes(dumps(self._format.reduce(compiled)))
                Path(draft).replace(path)

    def _path(self, signature: Any, codegen: Any) -> Path:
        function = self._dispatcher.py_func
        package = function.__module__.partition(".")[0]
        types = [(argument, getattr(argument, "fields", None)) for argument in signature]
        inputs = (numba.__version__, sys.version, codegen.magic_tuple(), types)
        key = repr((inputs, list(_definition(self._dispatcher, package, set()))))
        name = f"{function.__qualname__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.nbc"
        return Path(self.cache_path, name)


def _definition(value: Any, package: str, seen: set[Any]) -> Iterator[Any]:
    """A constant's value, or a function's code with the definition of every global that it names."""
    function = getattr(value, "__wrapped__", value)  # of a kernel or an intrinsic
    if isinstance(value, np.ndarray):
        yield value.dtype, value.tolist()
    elif isinstance(value, type):  # enums and named tuples
        yield value, getattr(value, "__members__", None), getattr(value, "_fields", None)
    elif isinstance(value, _CONSTANTS):
        yield value
    elif (
        isinstance(function, FunctionType) and function.__module__.startswith(package) and function not in seen
    ):
        seen.add(function)
        yield function.__module__, function.__qualname__, function.__defaults__
        yield getattr(value, "targetoptions", None)
        names: list[str] = []
        for code in _nested(function.__code__):
            yield code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType)]
            names += code.co_names
        found = [function.__globals__.get(name) for name in names]
        modules = [m for m in found if isinstance(m, ModuleType) and m.__name__.startswith(package)]
        found += [getattr(module, name, None) for module in modules for name in names]
        for inner in found + [cell.cell_contents for cell in function.__closure__ or ()]:
            yield from _definition(inner, package, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

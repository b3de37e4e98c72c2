"""The process's one library handle, made at first use so that a program may set QUANTJIT_* after importing."""

import ctypes
import functools
import json
from typing import Any

from quantjit import _capi


def overrides() -> dict[str, str]:
    """Settings that take the place of the environment's."""
    return {}


@functools.cache
def handle() -> ctypes.c_void_p:
    pairs = [(name.encode(), value.encode()) for name, value in overrides().items()]
    settings = (_capi.Setting * len(pairs))(*pairs)
    options = _capi.LIBRARY_OPTIONS.pack(_capi.LIBRARY_OPTIONS.size, ctypes.addressof(settings), len(pairs), 0, 0, 0)
    library = ctypes.c_void_p()
    _capi.check(_capi.library_create(options, library))
    return library


def describe() -> dict[str, Any]:
    """The version, formats, devices, compilers, cache and settings, as `quantjit info` shows them."""
    reports: list[dict[str, Any]] = []
    _capi.check(
        _capi.library_describe(handle(), _capi.Sink(lambda _, text, __: reports.append(json.loads(text))), None)
    )
    return reports[0]

"""The process's one library handle, made at first use so that a program may set QUANTJIT_* after importing."""

import ctypes
import functools
import json
import os
from typing import Any

from quantjit import _capi
from quantjit._nvidia import search_setting


@functools.cache
def handle() -> ctypes.c_void_p:
    pairs = [_capi.Setting(name.encode(), os.fsencode(value)) for name, value in search_setting().items()]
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

"""Where this Python's packages keep NVRTC and cuBLAS, be it torch or one of our extras that brought them."""

import os
import sys
from pathlib import Path

SETTING = "QUANTJIT_CUDA_SEARCH"


def search_setting() -> dict[str, str]:
    """The user's own folders, then those of NVIDIA's wheels and of Conda. It is empty if there are none."""
    folders = [Path(entry, "nvidia").absolute() for entry in sys.path]
    if Path(sys.base_prefix, "conda-meta").is_dir():
        folders.append(Path(sys.base_prefix))
    names = [os.environ.get(SETTING), *(str(folder) for folder in folders if os.path.isdir(folder))]
    value = ":".join(dict.fromkeys(filter(None, names)))
    return {SETTING: value} if value else {}

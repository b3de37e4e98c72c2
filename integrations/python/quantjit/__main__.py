"""The `quantjit` command of a wheel: hands the process over to the native program."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from quantjit._nvidia import search_setting


def main() -> NoReturn:
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).parent / "bin/quantjit")
    os.execve(program, [program, *sys.argv[1:]], os.environ | search_setting())


if __name__ == "__main__":
    main()

"""FP8COMM_ENABLE, which does what fp8comm.enable does for a program that never names fp8comm."""

import _fp8comm_entry
from fp8comm._extension import is_the_program
from fp8comm._variable.parse import parse
from fp8comm._variable.watcher import Watcher


def obey() -> None:
    """Called once, when the package is imported."""
    value = _fp8comm_entry.requested()
    # `python -m fp8comm` reports a wrong value among its findings.
    if value is not None and not is_the_program():
        Watcher(parse(value)).start()

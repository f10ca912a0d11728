"""The peak resident memory of this process, where the system has Linux's accounts of it."""

import re
from contextlib import suppress
from pathlib import Path

_RESET_PEAK = "5"


def reset_peak() -> bool:
    """Forget the peak so far, and say whether that was possible."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
        return True
    return False


def peak_bytes() -> int | None:
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024
    return None

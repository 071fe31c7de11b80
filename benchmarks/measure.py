"""Wall time and peak resident memory of one call, on Linux."""

import re
import time
from pathlib import Path


def resident_gigabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def measured(function, *arguments, **options):
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the earlier peak.
    before, start = resident_gigabytes("VmRSS"), time.perf_counter()
    function(*arguments, **options)
    seconds, peak = time.perf_counter() - start, resident_gigabytes("VmHWM")
    return f"{seconds:.2f} s, {peak:.2f} GB (+{peak - before:.2f})"

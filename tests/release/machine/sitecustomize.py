"""Makes every Linux machine look like the one that a stored home was written on."""

import os
from pathlib import Path

read_text = Path.read_text


def read_with_fixed_cpu(path, *args, **options):
    return "model name : Test CPU\n" if str(path) == "/proc/cpuinfo" else read_text(path, *args, **options)


Path.read_text = read_with_fixed_cpu
os.sched_getaffinity = lambda pid: {0, 1}

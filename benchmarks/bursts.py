"""Other work on one core, in bursts of about a second, until it is killed: python -m benchmarks.bursts"""

import random
import time

import psutil

BURST_SECONDS = (0.5, 1.5)
PAUSE_SECONDS = (0.5, 3.5)


def main() -> None:
    process = psutil.Process()
    process.cpu_affinity(process.cpu_affinity()[-1:])
    while True:
        time.sleep(random.uniform(*PAUSE_SECONDS))
        end = time.monotonic() + random.uniform(*BURST_SECONDS)
        while time.monotonic() < end:
            pass


if __name__ == "__main__":
    main()

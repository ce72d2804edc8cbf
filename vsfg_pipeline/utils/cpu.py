"""The number of CPUs available to this process, which a container or a cluster scheduler may limit."""

import os

CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

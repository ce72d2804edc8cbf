"""vsfg: a pipeline that detects, identifies and indexes the animals in camera-trap photos."""

import os
import sys

# These dependencies send telemetry or install packages unless that is disabled before their first import.
os.environ.update(
    DAGSTER_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    YOLO_AUTOINSTALL="false",
    YOLO_OFFLINE="true",
)

# Arrow's default allocator requests huge pages, which doubles the time of a build that copies large tables once.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

# Outside Linux, Faiss and torch each bundle an OpenMP runtime, and initializing the second aborts the process.
if sys.platform != "linux":
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
if sys.platform == "darwin":  # On macOS the two runtimes also crash when multithreaded.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_THREAD_LIMIT", os.environ["OMP_NUM_THREADS"])

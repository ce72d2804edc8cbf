"""Inference backends: OpenVINO, torch, CUDA, int8 quantization and Dask."""

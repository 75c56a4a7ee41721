"""NVIDIA GPUs: Triton kernels and cuBLAS, replayed as CUDA graphs."""

"""NVIDIA GPUs: PyTorch holds the memory, and Triton compiles the kernels."""

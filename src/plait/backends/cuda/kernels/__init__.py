"""Triton kernels. Parameters in capitals are fixed when a kernel is compiled."""

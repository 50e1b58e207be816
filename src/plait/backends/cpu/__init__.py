"""The CPU backend: kernels written in Python, compiled for this machine by LLVM, run as one native call."""

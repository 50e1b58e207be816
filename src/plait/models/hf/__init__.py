"""Hugging Face checkpoints, translated to GGUF's keys and tensors. Models are built from nothing else."""

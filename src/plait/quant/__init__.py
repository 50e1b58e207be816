"""How weights are stored: block layouts, and tensors that are read on demand."""

"""The pieces that families are made of. Each takes its tensors once, and builds nodes whenever it is called."""

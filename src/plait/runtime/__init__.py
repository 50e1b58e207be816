"""`Context.decode`: check a batch, give it pages, split it and run it."""

"""Which pages hold which rows of which sequences. Bookkeeping only: backends hold the bytes."""

"""Vision encoders: how a picture becomes rows of a prompt."""

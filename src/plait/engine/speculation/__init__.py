"""Speculation: drafters guess the next tokens, and one step of the model checks them all."""

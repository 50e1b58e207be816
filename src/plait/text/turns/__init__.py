"""What a turn holds besides its text: reasoning and tool calls, on the way to a model and back."""

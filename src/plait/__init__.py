"""Run language models on your own hardware."""

"""Structured output: holds an answer to JSON, a regular expression or a grammar."""

"""Text in and out: tokenizers, streaming decoding and chat templates."""

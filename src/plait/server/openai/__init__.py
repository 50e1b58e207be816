"""OpenAI's /v1/models, /v1/chat/completions, /v1/completions and /v1/embeddings."""

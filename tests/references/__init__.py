"""Stand-ins for models that transformers lacks, written from their publishers' descriptions."""

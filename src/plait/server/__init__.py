"""HTTP dialects over one request type."""

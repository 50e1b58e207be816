"""Pictures: reading them as people have them, and shaping their pixels for an encoder."""

"""Backends turn a graph into machine code and own the memory that it runs on."""

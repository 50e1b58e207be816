"""Reads LoRAs and control vectors from their files, and fits them to a model."""

"""Encoders, heads and the inference runtime."""

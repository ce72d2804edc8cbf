"""Decoding photos and clips in subprocesses: identity, metadata, frames and crops."""

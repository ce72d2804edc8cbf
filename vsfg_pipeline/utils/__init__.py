"""Helpers that depend on no other vsfg package."""

"""Helpers that both `tests` and `benchmarks` use. Those two packages never import each other."""

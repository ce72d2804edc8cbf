"""Generates a small synthetic station from a seed, for `vsfg demo` and the tests."""

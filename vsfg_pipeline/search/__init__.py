"""Answers queries from the assets that a run has published."""

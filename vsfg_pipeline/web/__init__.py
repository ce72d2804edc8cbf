"""The HTTP service: its JSON API and the review, search and overview pages."""

"""Taxon names: spelling, synonyms, special words and the checklist hierarchy."""

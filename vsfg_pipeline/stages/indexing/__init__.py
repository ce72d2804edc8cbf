"""Stage 6: the Faiss index, the species gallery and the search catalog, which search reads."""

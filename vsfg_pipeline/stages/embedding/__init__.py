"""Stage 2: backbone features and embeddings of the stored crops."""

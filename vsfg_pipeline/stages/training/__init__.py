"""Stage 5: splits, model training, evaluation and promotion."""

"""Stage 4: resolves the labels of every source to crops and frames."""

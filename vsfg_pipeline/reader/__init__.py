"""Read access to the lake: snapshots, and the overlay of decisions made since the last run."""

"""Stage 7: candidate species for each crop, and observations and rates for each station."""

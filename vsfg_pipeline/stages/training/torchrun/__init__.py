"""Training one stage in several processes or on several machines."""

"""Settings: their types, defaults and profiles, and the YAML file that stores them."""

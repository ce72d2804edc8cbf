"""Storage: the durable store, the published outputs with their manifests, and the SQL views."""

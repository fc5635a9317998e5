"""Changes the behavior of existing modules: class patches, the transform table and replicas."""

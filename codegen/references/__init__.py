"""The references of the built-in families that a `family.toml` declares, by their names."""

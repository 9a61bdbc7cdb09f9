"""The configuration: one typed tree, read from TOML."""

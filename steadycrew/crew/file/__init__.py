"""From a crew's YAML to checked settings."""

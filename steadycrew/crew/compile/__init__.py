"""From a crew's settings to its plan."""

"""The commands, grouped by subject. A command's docstring is its `--help` text."""

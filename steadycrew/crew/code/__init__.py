"""The Python that a crew names: importing it, and making tools, graphs and models from it."""

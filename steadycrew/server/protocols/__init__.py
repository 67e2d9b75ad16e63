"""Other people's chat protocols, as adapters over a turn's events."""

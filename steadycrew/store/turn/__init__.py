"""What Redis holds for one turn."""

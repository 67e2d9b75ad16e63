"""What Redis holds for a session and for its user."""

"""What each caller may do and see. The API, the console and the protocols all go through this."""

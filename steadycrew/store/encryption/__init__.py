"""Which keys of encryption Redis needs, and changing them."""

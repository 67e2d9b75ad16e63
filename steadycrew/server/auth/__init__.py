"""Who is calling: tokens, OpenID Connect, or the application's own sign-in."""

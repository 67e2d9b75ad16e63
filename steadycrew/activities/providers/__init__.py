"""What differs between model providers: errors, finish reasons, streams and message rules."""

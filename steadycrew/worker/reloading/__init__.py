"""What `--reload` needs: noticing that a crew was edited, importing it anew, and serving the result."""

"""The routes under /v1. Each does what one method of `Client` does."""

"""Removing what a crew no longer keeps, and the entries of indexes that lead to nothing."""

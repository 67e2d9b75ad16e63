"""Data that crosses boundaries, and errors."""

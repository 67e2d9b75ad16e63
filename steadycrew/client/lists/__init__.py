"""Listing turns, sessions, approvals and audit events."""

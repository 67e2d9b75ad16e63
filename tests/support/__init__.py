"""Servers and a mock provider for the tests."""

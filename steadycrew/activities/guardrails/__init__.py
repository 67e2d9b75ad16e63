"""The checks that guardrails make on a text."""

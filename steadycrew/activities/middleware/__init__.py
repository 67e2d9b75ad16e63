"""What runs before and after an agent: middleware and guardrails."""

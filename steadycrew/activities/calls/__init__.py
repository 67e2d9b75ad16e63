"""The one tool call and the one model call, and the policy that both pass through."""

"""What a step can wait for: approvals, questions, outside events and sleeps."""

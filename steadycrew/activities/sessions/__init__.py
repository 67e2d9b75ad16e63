"""The steps that tie a turn to its session: opening, summarising and committing."""

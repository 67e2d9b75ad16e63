"""All that a turn does outside the workflow: the call pipeline, graph steps and bookkeeping."""

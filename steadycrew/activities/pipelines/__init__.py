"""The steps of a pipeline that run no agent: edges, prompts, maps and joins."""

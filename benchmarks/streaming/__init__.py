"""The job with a model that streams. The model, plain LangGraph and each worker have a process of their own.

measures    `streaming` and `overload`
faults      `recovery` and `busy`
model       a server in OpenAI's chat format
plain       the job on LangGraph alone, with no durability
rig         the processes, their counters, and turns that are sent to them
histories   what the turns' histories show: billable actions, retries and timeouts
"""

"""The chaos run: turns with tools and approvals, while workers and servers are killed.

`script` says what each turn does, `model` and `crew/tools.py` do it, `users` send and decide, `stage` holds
the processes, `faults` kills them, and `verdict` compares the `ledger` with what the product says.
"""

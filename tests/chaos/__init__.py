"""The chaos run: turns with tools, approvals and waits, while workers, servers and the network fail.

`script` says what each turn does, `model` and `crew/` do it, and `people/` send, decide and deliver.
`stage` holds the processes, `faults` plans what goes wrong, and `saboteur` makes it happen. The `ledger` has
what really happened and `records` what the product says; `checks/` compares the two for the `report`.
"""

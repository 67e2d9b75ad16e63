"""Loading a crew, from its folder to the `Crew` that a worker serves. Start reading at `loader.py`.

`file/` reads the YAML, `compile/` makes the plan of it, and `code/` makes the Python objects that the plan
names. `gates/` evaluates the expressions that decide whether a call needs approval.
"""

"""The cases of an eval: their file format, and the way from a turn to a case and from a case to a fork.

format.py         the keys of a case
reading.py        files and folders of cases, with every fault by its line
writing.py        a case as YAML
from_turn.py      the case that a turn makes
to_seed.py        the request and the seed with which a case runs
results.py        a tool's result, both ways
history.py        the earlier conversation, both ways
graph_states.py   a graph's state from earlier turns, both ways
sealing.py        keeping what has no plain form
"""

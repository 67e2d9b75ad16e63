"""Running cases against a crew, for `steadycrew eval` and for pytest.

fitting.py       whether the cases name only what the crew has
running.py       a worker of its own, and each case as a fork
differences.py   how a turn differs from what its case expects
results.py       the outcome of a run, as text and as JSON
junit.py         the same as JUnit XML
"""

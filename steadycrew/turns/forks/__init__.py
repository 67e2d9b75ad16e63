"""Reading a turn so that it can be run again, and storing the fork that does so.

past.py        what the turn began with
graphs.py      the part of that which is its graphs' state
recording.py   the calls that it made, and the decisions that it got
copying.py     which of its records a fork from a step keeps
lineage.py     the turns that it descends from, if it is a fork
seeding.py     writing all that into the new turn and its session
"""

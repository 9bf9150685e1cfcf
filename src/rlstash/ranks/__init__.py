"""How the processes of a job agree. They talk through the job's key-value store, and never by a collective.

`job.py` finds the job, `link.py` carries messages, `calls.py` has all ranks do one thing, and `turns.py` says when.
"""

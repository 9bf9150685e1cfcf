"""A job's checkpoint, for another number of ranks: which values come back, and which stay as the script built them.

`places.py` lays out one rank's stored state, so that ranks can be compared. `signs.py` tells what a place is, and
`choice.py` decides.
"""

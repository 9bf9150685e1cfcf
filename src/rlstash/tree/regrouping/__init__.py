"""A job's checkpoint, for another number of ranks: which values come back, and which stay as the script built them.

1. `places.py` lays out one rank's stored state, so that ranks can be compared.
2. `signs.py` tells what one place is, and `kinds.py` sorts them all into weights, envs and buffers.
3. `own.py` finds the places that a rank cannot take, and `afresh.py` adds what goes with them.
4. `editing.py` marks those in the stored state, for an ordinary restore.
"""

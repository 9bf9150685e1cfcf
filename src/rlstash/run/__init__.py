"""Writing a run.

`run.py` is what users call, `checkpoint_manager.py` saves and resumes, and `autosave.py` says when to save.
"""

from rlstash.run.run import Run

__all__ = ["Run"]

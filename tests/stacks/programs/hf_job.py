"""Several starts of hf_training.py in each process of a job, since its imports are slow. Each argument is one's."""

import os
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import rlstash

warnings.simplefilter("error", rlstash.StashWarning)
warnings.filterwarnings("ignore", "This process is one of")  # of a Run that a test means to be refused
program = str(Path(__file__).with_name("hf_training.py"))
for start in sys.argv[1:]:
    sys.argv = [program, *start.split()]
    with mock.patch.dict(os.environ):  # accelerate keeps its settings there
        runpy.run_path(program, run_name="__main__")

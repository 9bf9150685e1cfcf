"""Import this before TorchRL. Its C++ extension is built for one torch, and loads with another only if bound lazily."""

import importlib
import os
import sys

importlib.import_module("torch")
flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)
importlib.import_module("torchrl._torchrl")
sys.setdlopenflags(flags)

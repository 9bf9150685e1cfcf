"""Having a small run go the way of a large one."""

import math
from contextlib import contextmanager
from unittest import mock

from rlstash.storage import Folder, listing
from rlstash.store import collection


@contextmanager
def kept_up_by(way, few=2):
    """Keep up by the kernel's "reports", by "ranges" of names as on a bucket, or by "full listings" as when small."""
    few = math.inf if way == "full listings" else few
    mirror = Folder.mirror if way == "reports" else lambda *_: None
    with (
        mock.patch.object(listing, "FEW", few),
        mock.patch.object(Folder, "mirror", mirror),
        mock.patch.object(collection, "_RECENT", 2),
    ):
        yield

"""Making the manager that stands behind a new `Run`."""

from typing import Any

from rlstash import sources
from rlstash.run.apart import Apart
from rlstash.run.checkpoint_manager import CheckpointManager
from rlstash.run.config import capture_config
from rlstash.run.teams import new_team
from rlstash.sources import Source
from rlstash.storage import locate_for_writing
from rlstash.storage.scratch import Scratch
from rlstash.store.keep import Keep


def new_manager(location: Source, keep: Keep | None, config: Any, global_rng: bool, ranks: object) -> CheckpointManager:
    storage = locate_for_writing(sources.location_of(location))
    captured = None if config is None else capture_config(config)
    apart = Apart(storage.url, ranks)
    apart.warn_once_in_a_job()
    team = new_team(storage, ranks)
    options = {"config": captured, "global_rng": global_rng, "settings": config, "ranks": team, "apart": apart}
    scratch = Scratch.of_this_process()
    if scratch is not None:  # `rlstash check` has started this process, and needs every checkpoint: so no `keep`
        from rlstash.run.checked_script import CheckedManager  # here, to keep `import rlstash` quick

        return CheckedManager(scratch, storage, **options)
    return CheckpointManager(storage, keep=keep, **options)

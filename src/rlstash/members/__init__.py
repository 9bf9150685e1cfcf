"""A pool's members as files: the log that names them, and each one's policy. It knows bytes, not objects."""

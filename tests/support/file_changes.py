"""A helper that changes a file's content without changing its metadata."""

import os
import time


def overwrite_keeping_stat(path, data):
    """Give the file other content, with the same inode, size and modification time."""
    before = path.stat()
    assert len(data) == before.st_size
    time.sleep(0.02)  # the file system's clock moves in ticks
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

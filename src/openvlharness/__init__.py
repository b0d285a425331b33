"""Turn any multimodal model into a visual reasoner that works from evidence.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command
line starts quickly.
"""

import sys

# `python -m` puts the current directory first on the import path, where its files would shadow
# installed libraries. This must come before any other import, `__future__` included.
if (
    sys.argv[:1] == ["-m"]
    and not sys.flags.safe_path
    and sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0] == __name__
):
    del sys.path[0]

import lazy_loader

from openvlharness.base.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

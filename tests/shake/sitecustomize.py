"""Python imports this at its start when the folder is on $PYTHONPATH."""

import sys

if "kmm.manager" in sys.orig_argv:
    import shake  # noqa: F401

"""Processes, locks and files: the only package that knows the operating system.

`native` is the module `posix` or `windows`, which offer the same names.
"""

import sys

if sys.platform == "win32":
    from perfbisect.system import windows as native
else:
    from perfbisect.system import posix as native

__all__ = ["native"]

"""A copy of koboldcpp.py that is ready sooner, for the launches that do not measure its start.

Every version sleeps for a second before it loads the model, and Python compiles a script at each start.
"""

import re
import shutil
import sys
from pathlib import Path

from perfbisect.builds.source import BuildContext
from perfbisect.projects.koboldcpp.script import SCRIPT

# Only the Python that compiled it can run it.
_QUICK_SCRIPT = f"{Path(SCRIPT).stem}.{sys.implementation.cache_tag}.pyc"
# The pauses between requests stay, since a processor that has idled may time the next one differently.
_OPENING_PAUSE = re.compile(rb"(?m)^( +init_library\(\).*\n(?: +print\(.*\n)* +)time\.sleep\([\d.]+\)")
# A file's time would make equal builds differ.
_COMPILE = ("-m", "compileall", "-qq", "-f", "-b", "--invalidation-mode", "unchecked-hash")
_COMPILE_SECONDS = 120


def keep_quick_script(context: BuildContext) -> None:
    """Add the copy to a build. A script that does not compile gets none, so that its launch says why."""
    edited = context.scratch / SCRIPT
    edited.write_bytes(_OPENING_PAUSE.sub(rb"\1pass", (context.source / SCRIPT).read_bytes()))
    context.shell.run([sys.executable, *_COMPILE, SCRIPT], context.scratch, timeout=_COMPILE_SECONDS)
    compiled = edited.with_suffix(".pyc")
    if compiled.is_file():
        shutil.move(compiled, context.keep / _QUICK_SCRIPT)


def quickest_script(folder: Path) -> Path:
    """Return the copy in a build's folder, or the script itself if there is none for this Python."""
    quick = folder / _QUICK_SCRIPT
    return quick if quick.is_file() else folder / SCRIPT

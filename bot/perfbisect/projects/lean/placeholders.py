"""A library that defines the symbols of the files that were left out."""

from collections.abc import Collection, Mapping
from pathlib import Path

from perfbisect.builds.source import MARK, BuildContext
from perfbisect.machine.toolchain import TOOLS

LIBRARY = "libperfbisect-placeholders.so"
LINKER_FLAGS = f"-Wl,--push-state,--no-as-needed,{LIBRARY},--pop-state"
_SECONDS = 600
_VTABLE_ENTRIES = 64
# Its type information is an object with the same entries, so that a dynamic_cast reports it too.
_VTABLE = """static void {symbol}_entry(void) {{ {body} }}
extern void *{symbol}[];
static const void *{symbol}_type[] = {{{symbol} + 2, "placeholder"}};
void *{symbol}[] = {{0, {symbol}_type, {entries}}};"""
# What a kernel prints passes through stdout's buffer, which is lost when a server is killed.
_START = f"""#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void unbuffer(void) {{ setvbuf(stdout, 0, _IOLBF, 0); }}
static int lacks(const char *files) {{ fprintf(stderr, "{MARK} <%s>\\n", files); return 1; }}
"""


def undefined_symbols(context: BuildContext, folder: Path) -> dict[str, str]:
    """Those that the folder's objects use and none of them defines, each with its demangled name."""
    objects = [str(path.relative_to(folder)) for path in folder.rglob("*.o")]
    listing = _run(context, folder, "nm", "--extern-only", "--portability", *objects) if objects else ""
    rows = [line.split()[:2] for line in listing.splitlines() if not line.endswith(":") and " " in line]
    symbols = sorted(
        {name for name, kind in rows if kind == "U"} - {name for name, kind in rows if kind != "U"}
    )
    names = _run(context, folder, "c++filt", *symbols).splitlines() if symbols else []
    return dict(zip(symbols, names, strict=True))


def write_library(
    context: BuildContext, folder: Path, owners: Mapping[str, Collection[str]], skippable: Collection[str]
) -> None:
    """The functions of `skippable` files return nothing, so a launch can go on and name more of them."""
    lines = [_START]
    for symbol, files in owners.items():
        say = f'lacks("{" ".join(sorted(files))}")'
        goes_on = all(file in skippable for file in files)
        body = f"static int said; if (!said) said = {say};" if goes_on else f"{say}; _exit(1);"
        if symbol.startswith("_ZTV"):
            lines.append(
                _VTABLE.format(symbol=symbol, body=body, entries=f"{symbol}_entry, " * _VTABLE_ENTRIES)
            )
        else:
            lines.append(f"void {symbol}(void) {{ {body} }}")
    (code := context.scratch / "placeholders.c").write_text("\n".join(lines))
    compiler = TOOLS["cc"].command(context.shell).split()
    _run(context, folder, *compiler, "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-o", LIBRARY, str(code))


def _run(context: BuildContext, folder: Path, *command: str) -> str:
    return context.shell.run(command, folder, timeout=_SECONDS).checked(command[0]).stdout

"""`perfbisect record`: pass a client's requests on to a server, and write them down for --replay."""

import shlex
from contextlib import suppress
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.quantities import plural
from perfbisect.recording.destination import Destination
from perfbisect.recording.proxy import Proxy
from perfbisect.recording.recording import Recording

# A client keeps its settings, so the port is the same each time if it can be.
_USUAL_PORT = 8484
_ANY_PORT = 0


def record(url: str, out: Path | None, port: int | None) -> int:
    """Record until the user ends it, and return the exit code."""
    if not url.strip() or out is None:
        raise BadInput(
            "Name the server and a file, as in `perfbisect record localhost:8080 --out chat.jsonl`."
        )
    destination = Destination.parse(url)
    with _listen(destination, port) as proxy, Recording(out) as recording, suppress(KeyboardInterrupt):
        print(f"Give your client the base URL http://127.0.0.1:{proxy.port}/v1")
        print(f"Its requests go on to {destination}, and into {out}. Ctrl-C ends the recording.", flush=True)
        proxy.serve(recording)

    if not recording.count:
        print(f"No request was recorded, so {out} was not kept.")
    else:
        print(f"Recorded {plural(recording.count, 'request')} in {out}. To find what slowed them down:")
        print(f"  perfbisect GOOD BAD --replay {shlex.quote(str(out))} --model MODEL")
    return 3 if recording.could_not_write else 0


def _listen(destination: Destination, port: int | None) -> Proxy:
    if port is None:
        with suppress(BadInput):
            return _listen(destination, _USUAL_PORT)
        port = _ANY_PORT
    if destination.is_loopback and destination.port == port:
        raise BadInput(f"Port {port} is the server's own. Choose another --port, or leave it out.")
    try:
        return Proxy(port, destination)
    except OSError as error:
        raise BadInput(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from error

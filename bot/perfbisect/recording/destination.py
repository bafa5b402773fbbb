"""The server that recorded requests go on to: its URL as people type it, and the way to reach it."""

import base64
import http.client
import ipaddress
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, quote, unquote, urlsplit

from requests.utils import get_environ_proxies, select_proxy

from perfbisect.errors import BadInput

_SECONDS_TO_CONNECT = 10
_DEFAULT_PORTS = {"http": 80, "https": 443}
_OPENAI_PATH = "/(chat/completions|completions|embeddings|responses|messages|models)"
# People paste the URL of a whole route as often as that of its server.
_AFTER_THE_BASE = re.compile(
    rf"((?P<version>/v1)?{_OPENAI_PATH}|(?P<only_version>/v1)|/completion|/api/v1/generate)?/*$"
)
_LONE_PORT = re.compile(r":?(\d{1,5})(/.*)?")


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


@dataclass(frozen=True)
class Destination:
    """A server. Shown as text, it has nothing of its URL that could hold a key."""

    scheme: str
    host: str
    port: int
    prefix: str = field(repr=False)  # A proxy in front of the server may want this before each path.
    has_version: bool  # The URL went on with /v1.
    query: str = field(repr=False)
    login: str | None = field(repr=False)

    @classmethod
    def parse(cls, typed: str) -> Self:
        """Read a URL such as localhost:8080, https://host/v1/ or a lone port, or raise `BadInput`."""
        text = typed.strip()
        if _LONE_PORT.fullmatch(text):
            text = "127.0.0.1:" + text.removeprefix(":")
        try:
            url = _split(text)
            host = (url.hostname or "").encode("idna").decode()
            if url.scheme not in _DEFAULT_PORTS or not re.fullmatch(r"[\w.:-]+", host) or url.port == 0:
                raise ValueError
        except ValueError:
            raise BadInput("That is not the URL of a server, such as http://localhost:8080.") from None
        if host in ("0.0.0.0", "::"):  # A server prints this when it listens on every address.
            host = "localhost"
        ending = _AFTER_THE_BASE.search(url.path)
        assert ending
        return cls(
            scheme=url.scheme,
            host=host,
            port=url.port or _DEFAULT_PORTS[url.scheme],
            prefix=quote(url.path[: ending.start()], safe="/%:@"),
            has_version=bool(ending["version"] or ending["only_version"]),
            query=quote(url.query, safe="/%:@&=+,"),
            login=_basic_login(url),
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def authority(self) -> str:
        """Return the value of the Host header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def target_for(self, asked: str) -> str:
        """Return the path and the query that the server gets for those of a client."""
        path, _, query = asked.partition("?")
        if path.startswith("/v1/v1/"):  # The client adds its own /v1 to the base URL that was printed.
            path = path.removeprefix("/v1")
        elif re.match(r"/v1/(api/|(completion|infill|embedding|tokenize|props|slots)$)", path):
            path = path.removeprefix("/v1")  # These are the servers' own routes, which have no /v1.
        elif self.has_version and re.fullmatch(_OPENAI_PATH, path):
            path = "/v1" + path
        if not path.startswith(self.prefix + "/"):
            path = self.prefix + path
        query = "&".join(part for part in (self.query, query) if part)
        return f"{path}?{query}" if query else path

    def begin_request(self, method: str, target: str) -> http.client.HTTPConnection:
        """Connect, and begin a request with the headers that the URL and the way there call for."""
        proxy = self._proxy()
        address = (proxy.hostname or "", proxy.port or 80) if proxy else (self.host, self.port)
        proxy_login = _basic_login(proxy) if proxy else None
        headers = {"Proxy-Authorization": proxy_login} if proxy_login else {}
        connection: http.client.HTTPConnection
        if self.scheme == "https":
            connection = http.client.HTTPSConnection(*address, timeout=_SECONDS_TO_CONNECT)
            if proxy:
                connection.set_tunnel(self.host, self.port, headers)
                headers = {}
        else:
            connection = http.client.HTTPConnection(*address, timeout=_SECONDS_TO_CONNECT)
            if proxy:
                target = f"{self}{target}"
        connection.putrequest(method, target, skip_host=True, skip_accept_encoding=True)
        connection.putheader("Host", self.authority)
        if self.login:
            connection.putheader("Authorization", self.login)
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.connect()
        connection.sock.settimeout(None)  # A long prompt may take minutes before its first token.
        return connection

    def _proxy(self) -> SplitResult | None:
        if self.is_loopback:
            return None
        proxy = select_proxy(str(self), get_environ_proxies(str(self)))
        return _split(proxy) if proxy else None


def _split(url: str) -> SplitResult:
    return urlsplit(url if "://" in url else f"http://{url}")


def _basic_login(url: SplitResult) -> str | None:
    if url.username is None:
        return None
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return "Basic " + base64.b64encode(login.encode()).decode()

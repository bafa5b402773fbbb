"""A server on loopback that answers as GitHub does for releases, and as a plain mirror under /mirror."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    path: str
    headers: dict


class ReleaseServer(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.digests, self.requests = {}, {}, []
        self.allowance = 60  # requests to the API
        self.refusals = {}  # by name: the status that each download gets
        self.cut_after = {}  # by name: the bytes after which each download breaks off

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, tag, name, content):
        self.files[tag, name] = content
        self.digests[tag, name] = f"sha256:{hashlib.sha256(content).hexdigest()}"

    def downloads(self, word=""):
        return [each for each in self.requests if each.path.startswith("/storage/") and word in each.path]

    def release(self, repository, tag):
        return {
            "tag_name": tag,
            "assets": [
                {
                    "name": name,
                    "state": "uploaded",
                    "size": len(content),
                    "digest": self.digests[tag, name],
                    "browser_download_url": f"{self.url}/{repository}/releases/download/{tag}/{name}",
                }
                for (its_tag, name), content in self.files.items()
                if its_tag == tag
            ],
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append(Asked(self.path, dict(self.headers)))
        self.do_HEAD()

    def do_HEAD(self):
        server = self.server
        asset = tuple(self.path.split("/")[-2:])
        if listing := re.fullmatch(r"/repos/([^/]+/[^/]+)/releases/tags/(.+)", self.path):
            server.allowance -= 1
            release = server.release(*listing.groups())
            if server.allowance < 0:
                self._send(403, b'{"message": "API rate limit exceeded"}', {"x-ratelimit-remaining": "0"})
            else:
                self._send(200 if release["assets"] else 404, json.dumps(release).encode())
        elif asset[1] in server.refusals:
            self._send(server.refusals[asset[1]])
        elif asset not in server.files:
            self._send(404)
        elif not self.path.startswith("/storage/"):
            self._send(302, headers={"Location": f"{server.url}/storage/{'/'.join(asset)}"})
        else:
            content = server.files[asset]
            revision = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
            rest = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
            start = int(rest[1]) if rest and self.headers.get("If-Range", revision) == revision else 0
            status = 416 if start >= len(content) else 206 if start else 200
            self._send(status, content[start:], {"ETag": revision}, server.cut_after.get(asset[1]))

    def _send(self, status, body=b"", headers=None, most=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:most])

"""The part of GitHub's API that perfbisect uses, on loopback, with faults on demand."""

import io
import itertools
import json
import re
import threading
import time
import zipfile
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from perfbisect.github.uploads import receipt

BOT = "github-actions[bot]"
REPO = r"/repos/(?P<repo>[^/]+/[^/]+)"
NOT_FOUND = (404, {"message": "Not Found"})
LAST_NUMBERED_PAGE = 99


@dataclass
class Request:
    method: str
    path: str
    query: dict
    body: object
    token: str | None
    at: float


@dataclass
class Fault:
    """Answers matching requests with `status`, or by hanging up if it is None."""

    method: str
    path: str
    status: int | None
    times: int = 1
    stored: bool = False  # the request takes effect all the same
    headers: dict = field(default_factory=dict)
    message: str = "Fault"
    page: bytes | None = None  # sent in place of the message
    hold: threading.Event | None = None  # nothing happens until this is set


class FakeGitHub:
    def __init__(self):
        self.url = ""
        self.logins = {"workflow-token": BOT, "personal-token": "maintainer"}
        self.permissions = {"maintainer": "write"}
        self.issues = {}  # more fields of each, by its number
        self.comments = []
        self.reactions = []
        self.pull_heads = {}
        self.pull_bases = {}
        self.pushed_at = None  # to the repository of any pull request's head
        self.opened = []  # the issues that were made through the API
        self.settings = {}  # more answers, by the path after the repository's
        self.reaches = {}  # the one repository of a token that is limited
        self.renamed = {}  # the present name of a repository, by its old one
        self.transferred = {}  # the present repository and number of an issue, by its old ones
        self._repositories = []  # A repository's id is its position here.
        self.jobs = {}
        self.job_kind = "bisect"
        self.logs = {}
        self.dispatched_run = None
        self.artifacts = {}
        self.finished_runs = set()
        self.cancelled = []
        self.dispatches = []
        self.faults = []
        self.requests = []
        self.before_request = lambda request: None
        self._ids = itertools.count(100)

    def add_comment(self, login, body, issue=1, repo="org/project"):
        number = next(self._ids)
        comment = {
            "id": number,
            "body": body,
            "created_at": "2026-01-01T12:00:00Z",
            "user": {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"},
            "url": f"{self.url}/repos/{repo}/issues/comments/{number}",
            "issue_url": f"{self.url}/repos/{repo}/issues/{issue}",
            "html_url": f"{self.url}/{repo}/issues/{issue}#issuecomment-{number}",
        }
        self.comments.append(comment)
        return comment

    def open_issue(self, login, title, body):
        number = len(self.opened) + 1
        issue = {"number": number, "title": title, "body": body, "state": "open", "user": {"login": login}}
        address = {"html_url": f"{self.url}/org/project/issues/{number}", "author_association": "NONE"}
        self.opened.append(issue | address)
        return self.opened[-1]

    def event(self, comment, action="created"):
        repo, issue = re.search(f"{REPO}/issues/(\\d+)", comment["issue_url"]).groups()
        return {
            "action": action,
            "comment": dict(comment),
            "issue": {"number": int(issue)},
            "repository": {"full_name": repo},
            "sender": comment["user"],
        }

    def bodies(self, login=BOT):
        return [comment["body"] for comment in self.comments if comment["user"]["login"] == login]

    def sent(self, method, path=""):
        return [r for r in self.requests if r.method == method and re.search(path, r.path)]

    def fail(self, *args, **options):
        self.faults.append(Fault(*args, **options))

    def set_job(self, target, status="completed", conclusion="success", runner="gpu-1", minutes=1):
        done = status == "completed"
        self.jobs[target] = {
            "id": zlib.crc32(target.encode()),
            "name": target if target == "gate" else f"{self.job_kind} {target}",
            "status": status,
            "conclusion": conclusion if done else None,
            "runner_name": runner,
            "started_at": "2026-01-01T00:00:00Z",
            "completed_at": f"2026-01-01T{minutes // 60:02}:{minutes % 60:02}:00Z" if done else None,
        }

    def upload(self, target, files, log=None):
        """End the target's job with an artifact. Its log vouches for that, unless `log` is given."""
        self.store(target, files)
        self.set_job(target)
        text = files.get("result.json", "") if isinstance(files, dict) else ""
        self.logs[self.jobs[target]["id"]] = (receipt(text.encode()) if log is None else log).encode()

    def store(self, target, files, at="2026-01-01T00:00:30Z"):
        """Replace an artifact, as any job can. `files` are bytes as they are, or named texts to zip."""
        archive = io.BytesIO(files if isinstance(files, bytes) else b"")
        if isinstance(files, dict):
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
                for name, text in files.items():
                    zipped.writestr(name, text)
        self.artifacts[next(self._ids)] = (f"perfbisect-{target}", archive.getvalue(), at)

    def answer(self, request):
        self.requests.append(request)
        self.before_request(request)
        matching = (f for f in self.faults if f.method == request.method and re.search(f.path, request.path))
        fault = next((fault for fault in matching if fault.times), None)
        if not fault:
            return self._route(request)
        fault.times -= 1
        if fault.hold:
            fault.hold.wait(30)
        if fault.stored:
            self._route(request)
        return fault.status, {"message": fault.message} if fault.page is None else fault.page, fault.headers

    def _route(self, request):
        if blob := re.fullmatch(r"/storage/(\d+)", request.path):
            return 200, self.artifacts[int(blob[1])][1]
        if log := re.fullmatch(r"/storage/logs/(\d+)", request.path):
            return 200, self.logs[int(log[1])]
        login = self.logins.get(request.token)
        if not login:
            return 401, {"message": "Bad credentials"}
        line = f"{request.method} {request.path}"
        if line == "GET /user":
            refusal = (403, {"message": "Resource not accessible by integration"})
            return refusal if login.endswith("[bot]") else (200, {"login": login})
        path = re.sub(
            r"^/repositories/(\d+)", lambda it: f"/repos/{self._repositories[int(it[1])]}", request.path
        )
        found = re.fullmatch(f"{REPO}(.*)", path)
        if found and (redirect := self._redirect(request, found["repo"], found[2])):
            return redirect
        if not found or self.reaches.get(request.token, found["repo"]) != found["repo"]:
            return NOT_FOUND
        if request.method == "GET" and found[2] in self.settings:
            return 200, self.settings[found[2]]
        match request.method, *(int(p) if p.isdecimal() else p for p in found[2].split("/")[1:]):
            case ("GET",):
                return 200, {"default_branch": "main", "full_name": found["repo"]}
            case "GET", "collaborators", user, "permission":
                return 200, {"permission": self.permissions.get(user, "read")}
            case "GET", "pulls", number if number in self.pull_heads:
                return 200, {
                    "head": {"sha": self.pull_heads[number], "repo": {"pushed_at": self.pushed_at}},
                    "base": {"sha": self.pull_bases.get(number)},
                }
            case "GET", "issues":
                return self._page(request, found["repo"], "/issues", self.opened[::-1])
            case "POST", "issues":
                return 201, self.open_issue(login, **request.body)
            case "PATCH", "issues", number:
                self.opened[number - 1].update(request.body)
                return 200, self.opened[number - 1]
            case method, "issues", "comments", number, *rest:
                return self._comment(method, found["repo"], number, rest, request.body)
            case method, "issues", number, *rest if number < 10:
                return self._issue(request, found["repo"], number, rest, login)
            case method, "actions", *rest:
                return self._actions(request, found["repo"], rest)
        return NOT_FOUND

    def _by_id(self, repo, rest, query):
        """Redirects and links name a repository by its id."""
        if repo not in self._repositories:
            self._repositories.append(repo)
        address = f"{self.url}/repositories/{self._repositories.index(repo)}{rest}"
        return f"{address}?{urlencode(query)}" if query else address

    def _redirect(self, request, repo, rest):
        """Redirect a request for what has moved: a read with 301, and a write with 307."""
        issue = re.fullmatch(r"/issues/(\d+)(.*)", rest)
        if repo in self.renamed:
            address = self._by_id(self.renamed[repo], rest, request.query)
        elif issue and (place := self.transferred.get((repo, int(issue[1])))):
            address = self._by_id(place[0], f"/issues/{place[1]}{issue[2]}", request.query)
        else:
            return None
        status = 301 if request.method == "GET" else 307
        return status, {"message": "Moved Permanently", "url": address}, {"Location": address}

    def _page(self, request, repo, rest, items):
        """A far page of issues is refused unless the cursor from the previous page's link comes with it."""
        has_cursor = rest == "/issues"
        size = min(int(request.query.get("per_page", 30)), 100)
        page = int(request.query.get("page", 1))
        if has_cursor and page > LAST_NUMBERED_PAGE and "after" not in request.query:
            return 422, {"message": "Pagination with the page parameter is not supported for large datasets"}
        start = int(request.query.get("after", (page - 1) * size))
        headers = {}
        if start + size < len(items):
            query = request.query | {"page": page + 1}
            if has_cursor:
                query["after"] = start + size
            headers["Link"] = f'<{self._by_id(repo, rest, query)}>; rel="next"'
        return 200, items[start : start + size], headers

    def _comment(self, method, repo, number, rest, body):
        comment = next((comment for comment in self.comments if comment["id"] == number), None)
        if not comment or f"/repos/{repo}/" not in comment["url"]:
            return NOT_FOUND
        if rest == ["reactions"]:
            self.reactions.append((number, body["content"]))
            return 201, {"id": 1, **body}
        if method == "PATCH":
            if refusal := _too_long(body):
                return refusal
            comment["body"] = body["body"]
        return 200, comment

    def _issue(self, request, repo, number, rest, login):
        if not rest:
            address = f"{self.url}/repos/{repo}/issues/{number}"
            return 200, {"number": number, "url": address, **self.issues.get(number, {})} | (
                {"pull_request": {"url": ""}} if number in self.pull_heads else {}
            )
        if request.method == "POST":
            return _too_long(request.body) or (
                201,
                self.add_comment(login, request.body["body"], number, repo),
            )
        listed = [
            comment for comment in self.comments if comment["issue_url"].endswith(f"{repo}/issues/{number}")
        ]
        return self._page(request, repo, f"/issues/{number}/comments", listed)

    def _actions(self, request, repo, rest):
        match rest:
            case "runs", _, "jobs":
                return 200, {"total_count": len(self.jobs), "jobs": list(self.jobs.values())}
            case "runs", _, "artifacts":
                listed = [
                    {
                        "id": number,
                        "name": name,
                        "size_in_bytes": len(archive),
                        "expired": False,
                        "created_at": at,
                    }
                    for number, (name, archive, at) in self.artifacts.items()
                ]
                return 200, {"total_count": len(listed), "artifacts": listed}
            case "runs", run, "cancel":
                if run in self.finished_runs:
                    return 409, {"message": "Cannot cancel a workflow run that is completed."}
                self.cancelled.append(run)
                return 202, {}
            case "artifacts", number, "zip":
                return 302, b"", {"Location": f"{self.url}/storage/{number}"}
            case "jobs", number, "logs" if number in self.logs:
                return 302, b"", {"Location": f"{self.url}/storage/logs/{number}"}
            case "workflows", workflow, "dispatches":
                self.dispatches.append((repo, workflow, request.body))
                return (200, {"workflow_run_id": self.dispatched_run}) if self.dispatched_run else (204, b"")
        return NOT_FOUND


def _too_long(body):
    if len(body["body"]) > 65536:
        return 422, {"message": "Body is too long (maximum is 65536 characters)"}
    return None


@contextmanager
def running_github():
    github = FakeGitHub()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            address = urlsplit(self.path)
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            token = self.headers.get("Authorization", "").partition(" ")[2] or None
            query = dict(parse_qsl(address.query))
            status, reply, *headers = github.answer(
                Request(self.command, address.path, query, body, token, time.monotonic())
            )
            if status is None:
                return
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **(headers[0] if headers else {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PATCH = respond

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        github.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield github
        finally:
            server.shutdown()

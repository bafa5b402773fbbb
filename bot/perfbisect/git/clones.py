"""Makes and refreshes perfbisect's own bare clone of a URL or of the user's repository."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.process import Git, GitFailed, Settings, as_text, parse_setting
from perfbisect.system.files import write_whole
from perfbisect.system.ledger import own_folder_like
from perfbisect.system.locks import locked
from perfbisect.system.receipts import GIT_FILES
from perfbisect.system.secrets import without_credentials

_URL = re.compile(r"(https?|ssh|git|file)://|\w[\w.-]*@\w[\w.-]*:|\w[\w-]*(\.[\w-]+)+:(?!//)")
_GITHUB = re.compile(
    r"(?:\w+://)?(?:[^/@]+@)?(?:www\.|ssh\.)?github\.com(?::\d+)?[:/]([\w.-]+/[\w.-]+)", re.IGNORECASE
)
_TRANSPORT = re.compile(r"(credential|http|url|protocol|ssh)\.|core\.sshcommand")
# This file lists our whole clones of the remotes, which hold the history that the user's clone lacks.
_LENDERS = "info/lenders"
_UNBORN_HEAD = "ref: refs/heads/master"
_LEFT_BY_A_KILLED_FETCH = ("*.lock", "packed-refs.new", "refs/**/*.lock", "objects/pack/tmp_*")
_FETCH_OPTIONS = (
    "--quiet",
    "--prune",
    "--no-tags",
    "--update-shallow",
    "--update-head-ok",
    "--no-write-fetch-head",
    "--no-recurse-submodules",
    "--no-write-commit-graph",
)


@dataclass(frozen=True)
class Clone:
    """One of our bare clones. It was either fetched from `url`, or borrows the objects of `theirs`."""

    git_dir: Path
    name: str
    web_url: str | None
    default_branch: str | None
    head: str | None
    url: str | None = None  # with any credentials
    theirs: Path | None = None  # the git folder of the user's repository
    given: Path | None = None  # the folder within the user's repository that they named
    submodule_bases: tuple[str, ...] = ()  # the URLs that a submodule's URL may be relative to
    settings: Settings = ()  # what git needs to fetch the files that a partial clone lacks
    notices: tuple[str, ...] = ()


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def clone_url(url: str, clones: Path, settings: Settings = ()) -> Clone:
    """Fetch the URL into its clone within `clones`. If it is out of reach, an earlier fetch serves."""
    if _GITHUB.match(url):
        # The address may have been copied from any page of the repository.
        url = re.sub(r"^(https?://[^/]+/[^/]+/[^/?#]+).*", r"\1", url)
    name = without_credentials(url).rstrip("/").removesuffix(".git").rstrip("/")
    git_dir = _clone_folder(clones, re.split("[/:]", name)[-1], identity=name)
    git = Git(git_dir)
    notices = []
    with _writing_to(git_dir):
        try:
            _fetch_branches_and_tags(git_dir, url, settings)
        except GitFailed as failure:
            if not _has_refs(git):
                raise BadInput(
                    f"Cannot clone {name}: {failure.reason.rstrip('.')}. Check the address and your "
                    "access to it, or clone it yourself and give that folder as --repo."
                ) from None
            notices.append(f"Cannot reach {name}, so its history is as last fetched ({failure.reason}).")

    head = git.ask("rev-parse", "--verify", "--quiet", "HEAD")
    default_branch = None
    if head:
        default_branch = git.text("symbolic-ref", "HEAD").removeprefix("refs/heads/")
    elif not _has_refs(git):
        raise BadInput(f"The repository at {name} has no commits yet.")
    return Clone(
        git_dir,
        name,
        _web_url(url),
        default_branch,
        head,
        url=url,
        submodule_bases=(url,),
        notices=tuple(notices),
    )


def borrow_clone(path: Path, clones: Path) -> Clone:
    """Make a clone that has the refs of the user's repository and points at its objects.

    The user's repository is only read.
    """
    if not path.is_dir() or not os.access(path, os.X_OK):
        raise BadInput(
            f"{without_credentials(str(path))} is not a folder that can be read. "
            "Give --repo the folder of a git clone, or a URL that starts with https://."
        )
    users_git = Git(path, bare=False, as_user=True)
    try:
        theirs = (path / os.fsdecode(users_git.run("rev-parse", "--git-common-dir")[:-1])).resolve()
        refs = users_git.run(
            "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags"
        )
        head = users_git.ask("rev-parse", "--verify", "--quiet", "HEAD")
    except GitFailed as failure:
        # Git exits with 128 both for this and for a repository that it refuses to read.
        if "not a git repository" in failure.reason:
            raise BadInput(
                f"{path} is not in a git repository. "
                "Run perfbisect in a clone, or name one with --repo PATH_OR_URL."
            ) from None
        raise BadInput(f"git cannot read {path}: {failure.stderr}") from None
    if not refs and not head:
        raise BadInput(f"The repository at {path} has no commits yet.")
    config = [parse_setting(entry) for entry in users_git.text("config", "--list", "-z").split("\0")]
    values = dict(config)
    if values.get("extensions.objectformat", "sha1") != "sha1":
        raise BadInput(f"{path} names its commits by SHA-256, and perfbisect reads only SHA-1 repositories.")

    top = top_folder(theirs)
    name = without_credentials(top.name.removesuffix(".git")) or "repository"
    git_dir = _clone_folder(clones, name, identity=str(theirs))
    with _writing_to(git_dir):
        _point_at(git_dir, theirs, refs, head)
    remote_urls = {}
    for remote in ("origin", "upstream"):
        if url := values.get(f"remote.{remote}.url"):
            remote_urls[remote] = absolute_url(url, top)
    return Clone(
        git_dir,
        os.fsencode(name).decode(errors="replace"),
        _project_page(remote_urls),
        _default_branch(users_git, refs, is_bare=top == theirs),
        head,
        theirs=theirs,
        given=path,
        submodule_bases=tuple(remote_urls.values()) or (str(top),),
        settings=_partial_clone_settings(config, top),
    )


def fetch_commit(git_dir: Path, url: str, sha: str, settings: Settings = ()) -> None:
    """Fetch a commit that no branch or tag leads to."""
    with _writing_to(git_dir):
        _fetch(git_dir, url, settings, sha)


def add_lender(git_dir: Path, lender: Path) -> None:
    """Give our clone the history of the whole clone `lender` too, from the next `borrow_clone` on."""
    with _writing_to(git_dir):
        names = {folder.name for folder in (*_lenders(git_dir), lender)}
        write_whole(git_dir / _LENDERS, "\n".join(sorted(names)).encode())


def make_git_dir(folder: Path, lender: Path, head: str, *, with_refs: bool = True) -> None:
    """Make a git folder that has the history of the git folder `lender`, and a HEAD of its own."""
    _make_skeleton(folder)
    refs = b""
    if with_refs and (lender / "packed-refs").exists():
        refs = (lender / "packed-refs").read_bytes()
    _point_at(folder, lender, refs, head)


def shallow_boundary(git_dir: Path) -> list[str]:
    """Return the commits at which a shallow clone's history ends."""
    return _words_in(git_dir / "shallow")


def parents_named(commit: bytes) -> list[str]:
    """Return the parents that a raw commit object names."""
    header = commit.partition(b"\n\n")[0]
    return re.findall(r"^parent (\w+)$", as_text(header), re.MULTILINE)


def top_folder(git_dir: Path) -> Path:
    """Return the top folder of a repository, which for a bare one is the git folder itself."""
    return git_dir.parent if git_dir.name == ".git" else git_dir


def absolute_url(url: str, top: Path) -> str:
    """Return a remote's URL. One that is a relative path starts from the repository's top folder."""
    return url if ":" in url else str(top / url)


def transport_settings(config: Settings) -> tuple[tuple[str, str], ...]:
    """Return the settings that say how to reach a remote."""
    return tuple((key, value) for key, value in config if _TRANSPORT.match(key) and "=" not in key)


def _clone_folder(clones: Path, name: str, identity: str) -> Path:
    """Return the folder for a clone. Its name goes into the ids of stored runs, so it must not change."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip(".-")[:40] or "repository"
    unique = hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]
    return own_folder_like(clones / f"{readable}-{unique}", GIT_FILES).resolve()


@contextmanager
def _writing_to(git_dir: Path) -> Iterator[None]:
    with locked(git_dir):
        _make_skeleton(git_dir)
        yield


def _make_skeleton(git_dir: Path) -> None:
    """Make what `git init` makes, in a way that is safe to repeat from wherever a kill left it."""
    for folder in ("objects/info", "objects/pack", "refs"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    if not (git_dir / "HEAD").exists():
        write_whole(git_dir / "HEAD", f"{_UNBORN_HEAD}\n".encode())


def _has_refs(git: Git) -> bool:
    return bool(git.text("for-each-ref", "--count=1"))


def _fetch_branches_and_tags(git_dir: Path, url: str, settings: Settings) -> None:
    listing = Git(git_dir, as_user=True, settings=settings).text("ls-remote", "--symref", "--", url, "HEAD")
    _fetch(git_dir, url, settings, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
    if default := re.match(r"ref: (refs/heads/\S+)", listing):
        write_whole(git_dir / "HEAD", f"ref: {default[1]}\n".encode())


def _fetch(git_dir: Path, url: str, settings: Settings, *refspecs: str) -> None:
    """Fetch the refspecs. The caller holds the clone's lock, so any of git's own locks is stale."""
    for pattern in _LEFT_BY_A_KILLED_FETCH:
        for stale in git_dir.glob(pattern):
            stale.unlink(missing_ok=True)
    Git(git_dir, as_user=True, settings=settings).run("fetch", *_FETCH_OPTIONS, "--", url, *refspecs)
    Git(git_dir).run("pack-refs", "--all")


def _point_at(git_dir: Path, lender: Path, refs: bytes, head: str | None) -> None:
    """Give `git_dir` these refs and this HEAD, and let it read the objects of `lender`."""
    # The files are written directly, because `git fetch` would insist on every blob being there.
    whole_clones = _lenders(git_dir)
    alternates = b""
    for folder in (lender, *whole_clones):
        alternates += os.fsencode((folder / "objects").as_posix()) + b"\n"
    write_whole(git_dir / "objects/info/alternates", alternates)
    write_whole(git_dir / "packed-refs", refs)
    write_whole(git_dir / "HEAD", f"{head or _UNBORN_HEAD}\n".encode())
    if boundary := _combined_boundary(git_dir, lender, whole_clones):
        write_whole(git_dir / "shallow", "".join(f"{sha}\n" for sha in boundary).encode())
    else:
        (git_dir / "shallow").unlink(missing_ok=True)


def _combined_boundary(git_dir: Path, lender: Path, whole_clones: list[Path]) -> list[str]:
    """Return the commits at which history ends once the whole clones have added theirs to the lender's."""
    lenders_boundary = shallow_boundary(lender)
    if not lenders_boundary:
        return []
    boundary = []
    for sha in lenders_boundary:
        if not any(_has_parents(clone, git_dir, sha) for clone in whole_clones):
            boundary.append(sha)
    for clone in whole_clones:
        boundary += shallow_boundary(clone)  # The remote itself may be shallow.
    return boundary


def _has_parents(whole_clone: Path, git_dir: Path, sha: str) -> bool:
    """Return whether the whole clone has every parent of a commit of `git_dir`."""
    try:
        parents = parents_named(Git(git_dir).run("cat-file", "commit", sha))
    except GitFailed:  # Git may list a commit that it has since pruned.
        return True
    return all(Git(whole_clone).ask("cat-file", "-e", parent) is not None for parent in parents)


def _lenders(git_dir: Path) -> list[Path]:
    folders = [git_dir.with_name(name) for name in _words_in(git_dir / _LENDERS)]
    return [folder for folder in folders if (folder / "objects").is_dir()]


def _words_in(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []


def _web_url(url: str) -> str | None:
    """Return the page of a repository on GitHub, or None if the URL leads elsewhere."""
    found = _GITHUB.match(url)
    return f"https://github.com/{found[1].removesuffix('.git')}" if found else None


def _project_page(remote_urls: Mapping[str, str]) -> str | None:
    """Return the page of the repository that has the project's pull requests."""
    origin = _web_url(remote_urls.get("origin", ""))
    upstream = _web_url(remote_urls.get("upstream", ""))
    # A fork's pull requests are upstream's. But a fork under another name is a project of its own.
    if origin and upstream and not have_same_name(origin, upstream):
        return origin
    return upstream or origin


def have_same_name(web_url: str, other_url: str) -> bool:
    """Return whether two repositories' addresses end in the same name, as a plain fork's does."""
    return web_url.rpartition("/")[2].lower() == other_url.rpartition("/")[2].lower()


def _default_branch(users_git: Git, refs: bytes, *, is_bare: bool) -> str | None:
    if remote_head := users_git.ask("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"):
        return remote_head.removeprefix("refs/remotes/origin/")
    current = (users_git.ask("symbolic-ref", "--quiet", "HEAD") or "").removeprefix("refs/heads/")
    # Only a bare repository's HEAD names its default branch. Otherwise it is just what is checked out.
    candidates = (current, "master", "main") if is_bare else ("master", "main", current)
    for name in candidates:
        if any(f" refs/{kind}/{name}\n".encode() in refs for kind in ("heads", "remotes/origin")):
            return name
    return None


def _partial_clone_settings(config: Settings, top: Path) -> Settings:
    """Return settings that let git fetch what a partial clone lacks, from its remote but into our clone."""
    remote = _promisor_remote(config)
    url = dict(config).get(f"remote.{remote}.url")
    if not (remote and url):
        return ()
    return (
        *transport_settings(config),
        ("remote.origin.url", absolute_url(url, top)),
        ("remote.origin.promisor", "true"),
        ("remote.origin.partialCloneFilter", "blob:none"),
    )


def _promisor_remote(config: Settings) -> str | None:
    """Return the name of the remote that a partial clone gets its missing objects from."""
    if remote := dict(config).get("extensions.partialclone"):
        return remote
    for key, value in config:
        found = re.fullmatch(r"remote\.(.*)\.promisor", key)
        if found and value:
            return found[1]
    return None

"""Makes and refreshes perfbisect's own bare clone of a URL or of the user's repository."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.process import Git, GitFailed, as_text
from perfbisect.system.files import write_whole
from perfbisect.system.ledger import own_folder_like
from perfbisect.system.locks import locked
from perfbisect.system.receipts import GIT_FILES
from perfbisect.system.secrets import without_credentials

_URL = re.compile(r"(https?|ssh|git|file)://|\w[\w.-]*@\w[\w.-]*:|\w[\w-]*(\.[\w-]+)+:(?!//)")
_GITHUB = re.compile(
    r"(?:\w+://)?(?:[^/@]+@)?(?:www\.|ssh\.)?github\.com(?::\d+)?[:/]([\w.-]+/[\w.-]+)", re.I
)
_TRANSPORT = re.compile(r"(credential|http|url|protocol|ssh)\.|core\.sshcommand")
_LENDERS = "info/lenders"  # lists our whole clones of the remotes, which hold what the user's clone lacks

Settings = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Clone:
    git_dir: Path
    name: str
    web_url: str | None
    default_branch: str | None
    head: str | None
    url: str | None = None  # what it was fetched from, credentials included
    theirs: Path | None = None  # or the user's git folder, whose objects it borrows
    submodule_bases: tuple[str, ...] = ()  # what a submodule's relative URL may be relative to
    settings: tuple[tuple[str, str], ...] = ()
    notices: tuple[str, ...] = ()
    given: Path | None = None  # the folder of the user's that was named


def is_url(source: str) -> bool:
    return bool(_URL.match(source))


def clone_url(url: str, clones: Path, settings: Settings = ()) -> Clone:
    if _GITHUB.match(url):
        url = re.sub(r"^(https?://[^/]+/[^/]+/[^/?#]+).*", r"\1", url)  # as copied from any page of it
    name = without_credentials(url).rstrip("/").removesuffix(".git").rstrip("/")
    git_dir = _folder(clones, re.split("[/:]", name)[-1], name)
    ours, notices = Git(git_dir), []
    with _locked(git_dir):
        try:
            user = Git(git_dir, as_user=True, settings=settings)
            listing = user.text("ls-remote", "--symref", "--", url, "HEAD")
            _fetch(git_dir, url, settings, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            if default := re.match(r"ref: (refs/heads/\S+)", listing):
                write_whole(git_dir / "HEAD", f"ref: {default[1]}\n".encode())
        except GitFailed as failure:
            if not ours.text("for-each-ref", "--count=1"):
                raise BadInput(
                    f"Cannot clone {name}: {failure.reason.rstrip('.')}. Check the address and your "
                    "access to it, or clone it yourself and give that folder as --repo."
                ) from None
            notices.append(f"Cannot reach {name}, so its history is as last fetched ({failure.reason}).")
    head = ours.ask("rev-parse", "--verify", "--quiet", "HEAD")
    if not head and not ours.text("for-each-ref", "--count=1"):
        raise BadInput(f"The repository at {name} has no commits yet.")
    branch = ours.text("symbolic-ref", "HEAD").removeprefix("refs/heads/") if head else None
    return Clone(git_dir, name, _web_url(url), branch, head, url, None, (url,), notices=tuple(notices))


def fetch_commit(git_dir: Path, url: str, sha: str, settings: Settings = ()) -> None:
    """Fetch a commit that no branch or tag leads to."""
    with _locked(git_dir):
        _fetch(git_dir, url, settings, sha)


def add_lender(git_dir: Path, lender: Path) -> None:
    """From the next `borrow` on, our clone also has the history of that whole clone."""
    with _locked(git_dir):
        names = {each.name for each in (*_lenders(git_dir), lender)}
        write_whole(git_dir / _LENDERS, "\n".join(sorted(names)).encode())


def parents_named(commit: bytes) -> list[str]:
    return re.findall(r"^parent (\w+)$", as_text(commit.partition(b"\n\n")[0]), re.MULTILINE)


def borrow(path: Path, clones: Path) -> Clone:
    """Mirror the refs of the user's repository, and point at its objects. Only reads theirs."""
    if not path.is_dir() or not os.access(path, os.X_OK):
        raise BadInput(
            f"{without_credentials(str(path))} is not a folder that can be read. "
            "Give --repo the folder of a git clone, or a URL that starts with https://."
        )
    user = Git(path, bare=False, as_user=True)
    try:
        theirs = (path / os.fsdecode(user.run("rev-parse", "--git-common-dir")[:-1])).resolve()
        listing = user.run(
            "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/remotes", "refs/tags"
        )
        head = user.ask("rev-parse", "--verify", "--quiet", "HEAD")
    except GitFailed as failure:
        if "not a git repository" in failure.reason:
            fix = "Run perfbisect in a clone, or name one with --repo PATH_OR_URL."
            raise BadInput(f"{path} is not in a git repository. {fix}") from None
        raise BadInput(f"git cannot read {path}: {failure.stderr}") from None
    if not listing and not head:
        raise BadInput(f"The repository at {path} has no commits yet.")
    config = [entry.partition("\n")[::2] for entry in user.text("config", "--list", "-z").split("\0")]
    values = dict(config)
    if values.get("extensions.objectformat", "sha1") != "sha1":
        raise BadInput(f"{path} names its commits by SHA-256, and perfbisect reads only SHA-1 repositories.")

    top = theirs.parent if theirs.name == ".git" else theirs
    name = without_credentials(top.name.removesuffix(".git")) or "repository"
    git_dir = _folder(clones, name, str(theirs))
    with _locked(git_dir):
        _point_at(git_dir, theirs, listing, head)
    remotes = {
        r: absolute_url(url, top) for r in ("origin", "upstream") if (url := values.get(f"remote.{r}.url"))
    }
    return Clone(
        git_dir,
        os.fsencode(name).decode(errors="replace"),
        _project_page(remotes),
        _default_branch(user, listing, working=top != theirs),
        head,
        theirs=theirs,
        submodule_bases=tuple(remotes.values()) or (str(top),),
        settings=_promisor_settings(config, top),
        given=path,
    )


def uncommitted(clone: Clone) -> tuple[str, int]:
    """The branch that the user has checked out, and how many of its files they have changed."""
    if clone.given:
        user = Git(clone.given, bare=False, as_user=True)
        with suppress(GitFailed):  # a bare repository has no files
            options = "--porcelain", "--untracked-files=no", "--ignore-submodules=dirty"
            changed = user.text("status", *options, env={"GIT_OPTIONAL_LOCKS": "0"})
            return user.text("branch", "--show-current"), len(changed.splitlines())
    return "", 0


def make_git_dir(folder: Path, lender: Path, head: str) -> None:
    """A git folder with `lender`'s history and a HEAD of its own."""
    _make_skeleton(folder)
    refs = lender / "packed-refs"
    _point_at(folder, lender, refs.read_bytes() if refs.exists() else b"", head)


def _make_skeleton(git_dir: Path) -> None:
    # What `git init` makes, but safe to repeat from wherever a kill left it.
    for folder in ("objects/info", "objects/pack", "refs"):
        (git_dir / folder).mkdir(parents=True, exist_ok=True)
    if not (git_dir / "HEAD").exists():
        write_whole(git_dir / "HEAD", b"ref: refs/heads/master\n")


def _point_at(git_dir: Path, lender: Path, refs: bytes, head: str | None) -> None:
    # The files are written directly: `git fetch` would insist on every blob being there.
    others = _lenders(git_dir)
    folders = [os.fsencode((each / "objects").as_posix()) + b"\n" for each in (lender, *others)]
    write_whole(git_dir / "objects/info/alternates", b"".join(folders))
    write_whole(git_dir / "packed-refs", refs)
    write_whole(git_dir / "HEAD", f"{head or 'ref: refs/heads/master'}\n".encode())
    lender_cut = _cut(lender)
    cut = [sha for sha in lender_cut if not any(_has_parents(each, git_dir, sha) for each in others)]
    if lender_cut:
        cut += [sha for each in others for sha in _cut(each)]
    if cut:
        write_whole(git_dir / "shallow", "".join(f"{sha}\n" for sha in cut).encode())
    else:
        (git_dir / "shallow").unlink(missing_ok=True)


def _lenders(git_dir: Path) -> list[Path]:
    listing = git_dir / _LENDERS
    folders = [git_dir.with_name(name) for name in listing.read_text().split()] if listing.exists() else []
    return [folder for folder in folders if (folder / "objects").is_dir()]


def _cut(git_dir: Path) -> list[str]:
    """Return the commits at which a shallow clone's history ends."""
    listing = git_dir / "shallow"
    return listing.read_text().split() if listing.exists() else []


def _has_parents(lender: Path, git_dir: Path, sha: str) -> bool:
    try:
        parents = parents_named(Git(git_dir).run("cat-file", "commit", sha))
    except GitFailed:  # git may list a commit that it has since pruned
        return True
    return all(Git(lender).ask("cat-file", "-e", parent) is not None for parent in parents)


def _folder(clones: Path, name: str, identity: str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip(".-")[:40] or "repository"
    folder = clones / f"{readable}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:12]}"
    return own_folder_like(folder, GIT_FILES).resolve()


@contextmanager
def _locked(git_dir: Path) -> Iterator[None]:
    with locked(git_dir):
        _make_skeleton(git_dir)
        yield


def _fetch(git_dir: Path, url: str, settings: Settings, *refspecs: str) -> None:
    # Under our lock, these can only be what a killed fetch left.
    for pattern in ("*.lock", "packed-refs.new", "refs/**/*.lock", "objects/pack/tmp_*"):
        for stale in git_dir.glob(pattern):
            stale.unlink(missing_ok=True)
    options = ["--quiet", "--prune", "--no-tags", "--update-shallow", "--update-head-ok"]
    options += ["--no-write-fetch-head", "--no-recurse-submodules", "--no-write-commit-graph"]
    Git(git_dir, as_user=True, settings=settings).run("fetch", *options, "--", url, *refspecs)
    Git(git_dir).run("pack-refs", "--all")


def absolute_url(url: str, top: Path) -> str:
    return url if ":" in url else str(top / url)


def transport_settings(config: Settings) -> tuple[tuple[str, str], ...]:
    """Return those that say how to reach a remote."""
    return tuple((key, value) for key, value in config if _TRANSPORT.match(key) and "=" not in key)


def _web_url(url: str) -> str | None:
    found = _GITHUB.match(url)
    return f"https://github.com/{found[1].removesuffix('.git')}" if found else None


def _project_page(remotes: dict[str, str]) -> str | None:
    origin, upstream = (_web_url(remotes.get(remote, "")) for remote in ("origin", "upstream"))
    # A fork's pull requests are upstream's. Under another name it is another project, as KoboldCpp is.
    if origin and upstream and origin.rpartition("/")[2].lower() != upstream.rpartition("/")[2].lower():
        return origin
    return upstream or origin


def _default_branch(user: Git, listing: bytes, *, working: bool) -> str | None:
    if remote := user.ask("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"):
        return remote.removeprefix("refs/remotes/origin/")
    current = (user.ask("symbolic-ref", "--quiet", "HEAD") or "").removeprefix("refs/heads/")
    for name in ("master", "main", current) if working else (current, "master", "main"):
        if any(f" refs/{kind}/{name}\n".encode() in listing for kind in ("heads", "remotes/origin")):
            return name
    return None


def _promisor_settings(config: list[tuple[str, str]], top: Path) -> tuple[tuple[str, str], ...]:
    """For a partial clone: let git fetch what it lacks, from the same place but into our clone."""
    values = dict(config)
    marked = (key.split(".")[1] for key, on in config if re.fullmatch(r"remote\..*\.promisor", key) and on)
    remote = values.get("extensions.partialclone") or next(marked, None)
    if not (url := values.get(f"remote.{remote}.url")):
        return ()
    return (
        *transport_settings(config),
        ("remote.origin.url", absolute_url(url, top)),
        ("remote.origin.promisor", "true"),
        ("remote.origin.partialCloneFilter", "blob:none"),
    )

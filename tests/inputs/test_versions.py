import hashlib
import itertools
import re
from datetime import UTC, datetime

import pytest

from perfbisect.errors import BadInput
from perfbisect.git.naming import Naming, describe, label
from perfbisect.git.repository import open_repository
from perfbisect.inputs.lookup import parse_moment
from perfbisect.inputs.mentions import split_range
from perfbisect.inputs.versions import resolve
from perfbisect.projects.kinds import KINDS
from tests.support.repos import Repo

BUILDS = KINDS["llama.cpp"].naming
PAGE = "https://github.com/org/project"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Builds 1 to 8, one a day from 2024-01-01."""
    folder = tmp_path_factory.mktemp("versions")
    repo, builds = Repo(folder / "repo"), {}
    for number in range(1, 9):
        repo.clock = int(datetime(2024, 1, number, 6, tzinfo=UTC).timestamp())
        subject = 'Revert "change (#103)" (#108)' if number == 8 else f"change (#10{number})"
        builds[number] = repo.commit(subject, {"a": "line\n" * number})
    repo.git("tag", "b2", builds[2])
    repo.git("tag", "-a", "-m", "release", "v1.55.1", builds[4])
    repo.git("tag", "v1.55.1_0a1b", builds[4])
    repo.git("branch", "v1.55.1", builds[1])
    repo.git("branch", "feature/x", builds[6])
    repo.git("update-ref", "refs/remotes/origin/main", builds[7])
    repo.git("update-ref", "refs/remotes/origin/only-there", builds[5])
    repository = open_repository(str(repo.path), folder / "home")
    yield repository, builds
    repository.close()


@pytest.mark.parametrize(
    ("number", "forms"),
    [
        (2, ["b2", "B2", " `b2` ", "“b2”", "build 2", "refs/tags/b2", f"{PAGE}/releases/tag/b2", "b2\r\n"]),
        (3, ["b3", "3", "Build: 3", "llama-b3-bin-win-cuda-cu12.2.0-x64", "llama.cpp b3", "b4~1", "b4^"]),
        (3, [f"{PAGE}/releases/download/b3/llama-b3-bin-macos-arm64.zip", "llama-b3-bin-ubuntu-x64.tar.gz"]),
        (
            3,
            [
                "{sha}",
                "{short}",
                "{upper}",
                f"{PAGE}/commit/{{sha}}#diff-1",
                f"{PAGE}/pull/9/commits/{{sha}}",
            ],
        ),
        (
            3,
            [
                "build: {short} (3)",
                "version: 3 ({short})",
                "0.1.0-dev (build 3, commit {short})",
                "b3-{short}",
            ],
        ),
        (3, ["build: 3 ({short}) with cc 12.2.0 for x86_64-linux-gnu", "b2-1-g{short}"]),
        (3, ["#103", "PR 103", "pr#103", f"{PAGE}/pull/103", f"{PAGE}/pull/103/files?w=1"]),
        (3, ["2024-01-03", "2024/01/03", "3 January 2024", "Jan 3, 2024", "2024-01-04T05:00:00Z"]),
        (4, ["v1.55.1", "1.55.1", "V1.55.1", "koboldcpp-1.55.1", "Welcome to KoboldCpp - Version 1.55.1"]),
        (5, ["HEAD~3", "head~3", "main~2^", "only-there"]),
        (6, ["feature/x", f"{PAGE}/tree/feature/x"]),
        (7, ["origin/main"]),
        (8, ["HEAD", "main", "MAIN", "three weeks ago", "yesterday", "today"]),
        (8, ["latest", "Latest master", "current", "newest", "the latest build", "2024-01", "Jan 2024"]),
        (2, ["latest release", f"{PAGE}/releases/latest"]),
    ],
)
def test_versions_as_people_write_them(project, number, forms):
    repository, builds = project
    sha = builds[number]
    texts = [form.format(sha=sha, short=sha[:8], upper=sha.upper()) for form in forms]
    assert {text: resolve(repository, text, BUILDS).sha for text in texts} == dict.fromkeys(texts, sha)


@pytest.mark.parametrize(
    "form",
    [
        "server-intel-b3",
        "ghcr.io/ggml-org/llama.cpp:server-cuda12-b3@sha256:" + "0a" * 32,
        "ghcr.io/ggerganov/llama.cpp:full-cuda--b1-{short}",
        "server-cuda (b3)",
        "llama-master-{short}-bin-win-avx2-x64.zip",
        "C:\\ai\\llama-b3-bin-win-cuda-12.4-x64\\llama-server.exe",
        "/opt/llama-b3/build/bin/llama-bench",
        "llama.cpp-b3.tar.gz",
        "llama.cpp-vulkan-b3-1-x86_64.pkg.tar.zst",
        "0.0.3",
        "b3-1",
        "{sha} is the first bad commit",
        "{sha} is the first bad commit\ncommit {sha}\nAuthor: A <a@b.c>\n\n    Fixes #101",
        "# first bad commit: [{sha}] change (#103)",
        "commit {sha} (HEAD -> main, tag: b3, origin/main)",
        "HEAD is now at {short} change (#103)",
        "* {short} (tag: b3) change (#103)",
        "{short} (#103)",
        "#103 ({short})",
        "b3 ({short})",
        "{short} (#999)",
        "version: 5 ({short}) built with cc (Ubuntu 11.4.0-1ubuntu1~22.04) 11.4.0",
        "main @ {short}",
        "org/project#103",
        f"[b3]({PAGE}/releases/tag/b3)",
        f"[this]({PAGE}/commit/{{sha}}).",
        "b3 onward",
        "**b3**,",
        "- b3 (Jan 5, 2024) with Llama-3-8B",
        "since build 3",
        "around January 3rd, 2024",
    ],
)
def test_a_version_inside_other_text(project, form):
    repository, builds = project
    assert resolve(repository, form.format(sha=builds[3], short=builds[3][:8]), BUILDS).sha == builds[3]


def test_a_subject_names_nothing(project):
    repository, builds = project
    for subject in ('Revert "change (#103)" (#108)', 'Revert "change (#103)" (#1...'):
        assert resolve(repository, f"{builds[8][:8]} {subject}", BUILDS).sha == builds[8]


@pytest.mark.parametrize(
    ("form", "numbers"),
    [
        ("b3 - latest", [3, 8]),
        ("b3 to main", [3, 8]),
        ("b3-b5", [3, 5]),
        ("{short} (#105)", [3, 5]),
        ("{short} change (#105)", [3, 5]),
        ("#105 ({short})", [5, 3]),
        ("b5 ({short})", [5, 3]),
        ("b3 unlike 1.55.1", [3, 4]),
        (f"[b3]({PAGE}/releases/tag/b2)", [3, 2]),
        ("before b3", [3, 2]),
    ],
)
def test_each_reading_is_listed_with_what_to_type(project, form, numbers):
    repository, builds = project
    with pytest.raises(BadInput) as refusal:
        resolve(repository, form.format(short=builds[3][:8]), BUILDS)
    typed = re.findall(r"`(.+?)` for", str(refusal.value))
    assert [resolve(repository, text, BUILDS).sha for text in typed] == [builds[n] for n in numbers]


def test_says_what_it_resolved_through(project):
    facts = {"b2": "tag b2", "b3": "count", "1.55.1": "tag v1.55.1", "#103": "#103", "main": "branch main"}
    for text, fact in facts.items():
        assert fact in resolve(project[0], text, BUILDS).how


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mian", r"main\?"),
        ("1.55.2", r"v1\.55\.1"),
        ("b9", "newest.*b8.*git fetch"),
        ("b0", "No commit"),
        ("--output=file", "starts with '-'"),
        ("`-x`", "starts with '-'"),
        ("  ", "empty"),
        ("a" * 100_000, "not a version"),
        ("a\0b", "not a version"),
        (":/change", "not a tag"),
        ("main@{99}", "has no main@"),
        ("main@{banana}", "has no main@"),
        ("main@{2001-01-01}", "has no main@"),
        ("@{upstream}", "no upstream configured"),
        ("FETCH_HEAD", "has no FETCH_HEAD"),
        ("pull/7/head", "git fetch origin pull/7/head"),
        ("ghcr.io/ggml-org/llama.cpp:server-cuda", "names no build.*--version"),
        (":server-cuda", "names no build"),
        ("koboldai/koboldcpp:latest", "names no build"),
        ("cudart-llama-bin-win-cuda-12.4-x64.zip", "names no build"),
        ("b3-mix-0a1b2c3", "not a tag"),
        ("llama-b3-windows-rocm-gfx1151-x64.zip", "not a tag"),
        ("ik_llama.cpp b3", "not a tag"),
        ("Vulkan 1.55.1", "not a tag"),
        ("the current driver", "not a tag"),
        ("0a1b2c3 (#103)", "(?s)'0a1b2c3' is not.*`#103` for"),
        ("2999-01", "in the future"),
        ("banana weeks ago", "not a tag"),
        ("a " * 140, "not a tag"),
        ("other-1.55.1", "not a tag"),
        ("2024-13-45", "not a tag"),
        ("f" * 40, "not a tag"),
        ("2020-01-01", "as old.*2020-01-01"),
        ("2999-01-01", "in the future"),
        ("#10", "pull request #10"),
        ("HEAD~99", "HEAD~99.*history"),
        ("b2..b3", "is a range"),
        ("version: 3 (fffffff)", "no commit fffffff.*b3 names"),
        (f"{PAGE}/issues/3", "issues/3.*page"),
    ],
    ids=lambda value: value[:20].replace("\0", ""),
)
def test_refuses_with_the_cause(project, text, message):
    with pytest.raises(BadInput, match=message):
        resolve(project[0], text, BUILDS)


def test_labels_and_descriptions(project):
    repository, builds = project
    assert [label(repository, builds[n], BUILDS) for n in (2, 3, 4)] == ["b2", "b3", "b4"]
    assert [label(repository, builds[n], Naming()) for n in (2, 3, 4)] == ["b2", None, "v1.55.1"]
    assert describe(repository, builds[3], BUILDS).model_dump() == {
        "subject": "change (#103)",
        "date": "2024-01-03",
        "label": "b3",
        "pull_request": 103,
        "files": 1,
        "added": 1,
        "removed": 0,
        "author": repository.git("log", "-1", "--format=%an", builds[3]),
    }
    assert describe(repository, builds[1], BUILDS).added == 1
    with pytest.raises(BadInput):
        resolve(repository, "b3", Naming())


def commit_named(repo, wanted):
    """A commit on no branch whose SHA satisfies `wanted`."""
    who = "Test <test@example.invalid> 1700000000 +0000"
    header = f"tree {repo.git('write-tree')}\nauthor {who}\ncommitter {who}\n\n"
    bodies = (f"{header}{n}\n" for n in itertools.count())
    body = next(b for b in bodies if wanted(hashlib.sha1(f"commit {len(b)}\0{b}".encode()).hexdigest()))
    (repo.path / ".git/body").write_text(body)
    return repo.git("hash-object", "-w", "-t", "commit", ".git/body")


def test_a_build_number_is_never_taken_for_hex(repo, opened):
    repo.commit("one")
    twin = commit_named(repo, lambda sha: sha[0] == "b" and sha[1:4].isdigit() and sha[1] != "0")
    assert resolve(opened(repo), twin[:4], Naming()).sha == twin
    with pytest.raises(BadInput, match=f"build {twin[1:4]}"):
        resolve(opened(repo), twin[:4], BUILDS)


def test_an_ambiguous_sha_is_refused(repo, opened):
    first = repo.commit("one")
    commit_named(repo, lambda sha: sha[:4] == first[:4])
    with pytest.raises(BadInput, match=first[:12]):
        resolve(opened(repo), first[:4], Naming())


def test_a_tag_beats_the_count_and_a_shallow_clone_never_counts(repo, opened, tmp_path):
    builds = [repo.commit(str(n)) for n in (1, 2, 3)]
    repo.git("tag", "b2", builds[2])
    repository = opened(repo)
    assert resolve(repository, "b2", BUILDS).sha == builds[2]
    assert label(repository, builds[1], BUILDS) is None
    repo.git("clone", "-q", "--depth=2", repo.path.as_uri(), str(tmp_path / "shallow"))
    assert resolve(opened(tmp_path / "shallow"), "b2", BUILDS).sha == builds[2]
    with pytest.raises(BadInput, match="--unshallow"):
        resolve(opened(tmp_path / "shallow"), "b1", BUILDS)


def test_in_a_fork_build_numbers_are_still_upstreams(repo, opened):
    upstream = [repo.commit(f"change (#{n})") for n in (1, 2, 3)]
    repo.git("checkout", "-q", "-b", "fork", upstream[1])
    repo.commit("ours")
    repo.merge("main")
    ours = [repo.commit("ours") for _ in range(3)]
    repo.git("checkout", "-q", "main")
    upstream += [repo.commit(f"change (#{n})") for n in (4, 5, 6, 7, 8)]
    repo.git("branch", "-m", "main", "synced")
    repo.git("branch", "-m", "fork", "main")
    repository = opened(repo)
    assert [resolve(repository, f"b{n}", BUILDS).sha for n in range(1, 9)] == upstream
    assert label(repository, ours[-1], BUILDS) is None


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("b1..b2", ("b1", "b2")),
        ("`v1.55.1...v1.56`", ("v1.55.1", "v1.56")),
        (f"{PAGE}/compare/b1...b2?diff=split", ("b1", "b2")),
        (f"{PAGE}/compare/main...me:project:fix%2Fa", ("main", "fix/a")),
        (f"{PAGE}/compare/main", None),
        ("v1.55.1", None),
        ("b1..", None),
        ("a..b..c", None),
    ],
)
def test_split_range(text, ends):
    assert split_range(text) == ends


def test_a_relative_date_means_the_same_all_day():
    for hour in (0, 23):
        now = datetime(2024, 3, 22, hour, tzinfo=UTC)
        for text in ("three weeks ago", "3.weeks.ago", "21 days ago"):
            assert parse_moment(text, now) == datetime(2024, 3, 1, 23, 59, 59, tzinfo=UTC)
        assert parse_moment("last week", now).day == 15
        assert parse_moment("9999 years ago", now) is None

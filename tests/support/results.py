"""Sample results, one for each verdict. Every call returns a new one, free to change."""

import hashlib

from perfbisect.result import (
    Change,
    Check,
    Commit,
    Dip,
    Explanation,
    Finding,
    Hunk,
    Model,
    Probe,
    Remedy,
    Result,
    Span,
    Suspect,
    TargetResult,
)


def sha(position):
    return hashlib.sha1(str(position).encode()).hexdigest()


GOOD, PARENT, CULPRIT, BAD, UPSTREAM = map(sha, (0, 29, 30, 40, 100))


def change(metric="tg128", before=100.0, after=80.0, *, unit="t/s", better="higher", noise=0.01, **more):
    ratio = after / before - 1
    figures = {"before": before, "after": after, "change": ratio, "interval": (ratio - noise, ratio + noise)}
    return Change(metric=metric, unit=unit, better=better, **figures, **more)


def finding(measured=None, **more):
    measured = measured or change()
    fields = {
        "kind": "commit",
        "commits": [CULPRIT],
        "parent": PARENT,
        "share": 0.99,
        "bisect_log": "local/bisect-1.log",
        "metrics": [change("pp512", 2000, 2004), measured],
    }
    return Finding(**measured.model_dump(), **fields | more)


def probes(speed=lambda position: 100.0 if position < 30 else 80.0):
    measured = [
        Probe(commit=sha(n), position=n, values={"pp512": 2000.0, "tg128": speed(n)}, launches=6)
        for n in (0, 40, 20, 30, 26, 28, 29)
    ]
    return [*measured, Probe(commit=sha(25), position=25, skipped="it does not build", log="local/25.log")]


def target(verdict="culprit", name="local", **more):
    fields = {
        "findings": [finding()] if verdict == "culprit" else [],
        "builds": 8,
        "launches": 42,
        "metrics": [change("pp512", 2000, 1996), change(after=79.8)],
        "probes": probes(),
        "backend": "cuda",
        "workload": "llama-bench -m tiny.gguf -p 512 -n 128",
        "model": Model(name="tiny.gguf", sha256="5e" * 32, generated=True),
        "machine": {"gpus": "2 x Example GPU", "compiler": "gcc 12.2.0"},
        "seconds": {"building": 310.0, "measuring": 84.0},
    }
    return TargetResult(name=name, verdict=verdict, **fields | more)


def result(*targets, **more):
    commits = {sha(n): Commit(subject=f"Change {n} (#{500 + n})", label=f"b{1000 + n}") for n in range(41)}
    size = {"files": 3, "added": 120, "removed": 45}
    commits[CULPRIT] = Commit(
        subject="Split by layer (#530)", date="2024-01-12", label="b1030", pull_request=530, **size
    )
    commits[UPSTREAM] = Commit(subject="Rework the kernels (#77)", label="b77", pull_request=77, **size)
    fields = {
        "run": "3f9a1c",
        "repo": "https://github.com/example/llama.cpp",
        "web_url": "https://github.com/example/llama.cpp",
        "project": "llama.cpp",
        "good": GOOD,
        "bad": BAD,
        "command": "perfbisect b1000 b1040",
        "commit_count": 40,
        "commits": commits,
    }
    return Result(targets=list(targets), **fields | more)


def culprit():
    return result(target())


def explained():
    diff = "@@ -10,3 +10,3 @@\n-    split = ROW;\n+    split = LAYER;\n"
    explanation = Explanation(
        same_output=Check(status="no", summary="The output differs from the parent's."),
        revert=Check(status="yes", summary="Reverting it on b1040 undoes 96% of the step.", recovers=0.96),
        tip=Check(status="yes", summary="The tip is still slow.", commit=sha(99), measured=change(after=81)),
        lines=Check(status="yes", summary="One hunk of 30 carries the step."),
        hunks=[Hunk(path="src/split mode.cpp", start=10, lines=3, diff=diff)],
        patch="local/undo-1.patch",
    )
    found = finding(
        explanation=explanation,
        merges=[sha(31)],
        remedies=[
            Remedy(setting="split_mode", was="row", now="layer", args="-sm row", recovers=0.97),
            Remedy(setting="flash_attn", was=None, now="1", args="-fa 0", recovers=None),
        ],
        other_targets={"one-gpu": [change(after=112), change("pp512", 2000, 2001)]},
        notes=["It changes the benchmark itself."],
    )
    dips = [Dip(metric="pp512", first_seen=sha(20), gone_by=sha(26), change=-0.3)]
    measured = target(findings=[found], dips=dips, notices=["`-fa on` is spelled `-fa 1` here."])
    measured.probes[2].patched = ["fix.patch"]
    return result(measured, notices=["The ends have diverged, so the search starts at their merge base."])


def through_upstream():
    inner = finding(change(after=78), commits=[UPSTREAM], parent=sha(99), bisect_log="local/upstream-1.log")
    merged = result(
        target(findings=[finding(upstream=inner)], workload="koboldcpp.py --model tiny.gguf"),
        project="koboldcpp",
        web_url="https://github.com/example/koboldcpp",
        upstream_web_url="https://github.com/example/llama.cpp",
    )
    merged.commits[CULPRIT] = Commit(subject="Merge branch 'master'", files=40, added=900, removed=700)
    return merged


def in_a_range():
    found = finding(kind="range", commits=[sha(28), sha(29), CULPRIT], parent=sha(27))
    return result(target("range", findings=[found]))


def gradual():
    slide = probes(lambda position: 100 - position / 2)
    return result(target("gradual", probes=slide, largest_possible={"tg128": -0.012}))


def not_reproduced():
    flat = {"metrics": [change(after=99.8)], "probes": probes(lambda _: 100.0)[:2]}
    return result(target("not_reproduced", largest_possible={"tg128": -0.012}, **flat))


def inconclusive():
    stopped = "The time budget is spent. A longer `--budget` would help."
    return result(target("inconclusive", remaining=[Span(good=sha(20), bad=sha(30))], stopped=stopped))


def with_suspects():
    counter = change("reread", 2, 66, unit="tokens", better="lower", noise=0, is_count=True, is_exact=True)
    sample = inconclusive()
    sample.targets[0].metrics.append(counter)
    sample.targets[0].suspects = [
        Suspect(**dict(counter), good=PARENT, bad=CULPRIT, commit_count=1, commits=[CULPRIT]),
        Suspect(**dict(change()), good=sha(20), bad=sha(26), commit_count=6, commits=[sha(21), sha(24)]),
    ]
    return sample


def failed():
    error = "b1000 does not build: cmake exited with status 1.\nnvcc fatal: unsupported architecture"
    return result(target("error", error=error, metrics=[], probes=[]))


def several_targets():
    faster = target("not_reproduced", "mi300x", metrics=[change("pp512", 900, 901), change(after=111)])
    return result(target(name="h100"), target(name="a100"), faster, failed().targets[0])


def compared():
    return result(target("compared", probes=[]), kind="compare", command="perfbisect compare b1000 b1040")


def across_targets():
    flash = target("compared", "flash", probes=[], metrics=[change(after=86, before_target="plain")])
    return result(flash, kind="compare", good=BAD)


def swept():
    speeds = {"-fa 0 -d 0": 100.2, "-fa 0 -d 4096": 100.2, "-fa 1 -d 0": 85, "-fa 1 -d 4096": 70}
    cells = [change(after=speed, setting=setting) for setting, speed in speeds.items()]
    return result(target("compared", probes=[], metrics=cells), kind="compare")


def many_metrics():
    """Return a result with 300 rows, of which the transposed ones take 30% longer."""
    rows = [
        change(f"time:m={m},a_t={t}", m, m * (slower + m % 7 / 1000), unit="us", better="lower")
        for m in range(100, 250)
        for t, slower in (("n", 1.0), ("t", 1.3))
    ]
    found = [finding(row, metrics=rows if index == 0 else []) for index, row in enumerate(rows[1::2])]
    seen = [
        Probe(
            commit=sha(n),
            position=n,
            values={row.metric: row.after if n > 29 else row.before for row in rows},
        )
        for n in (0, 29, 30, 40)
    ]
    measured = target(findings=found, metrics=rows, probes=seen, model=None, workload="bin/gemm_bench")
    return result(measured, project="custom")


SAMPLES = [
    culprit,
    explained,
    through_upstream,
    in_a_range,
    gradual,
    not_reproduced,
    inconclusive,
    with_suspects,
    failed,
    several_targets,
    compared,
    across_targets,
    swept,
    many_metrics,
]

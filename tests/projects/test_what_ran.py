"""A report says with which arguments its launches ran, and has no figure that a lean build changes."""

import pytest

from tests.support import llama_standin as llama

pytestmark = pytest.mark.usefixtures("cxx_and_make")


@pytest.mark.parametrize(("words", "is_lean"), [([], True), (["--full-builds"], False)])
@pytest.mark.slow(keep=1)
def test_shorter_launches_are_named_and_memory_needs_full_builds(repo, cli, tmp_path, words, is_lean):
    # By these speeds, the prompt is most of a launch however long that takes.
    bench = llama.BENCH.replace(
        '    printf("[");', '    if (system("sleep 0.12")) return 1;\n    printf("[");'
    )
    good = repo.commit(
        "Start", llama.files() | llama.speed(1, 100) | {"tools/llama-bench/llama-bench.cpp": bench}
    )
    repo.commit("Slower", llama.speed(1, 50))
    ran = cli(good, "main", "--repo", repo.path, "--model", llama.model(tmp_path), *words, "--json")
    assert ran.target["lean"] == is_lean
    metrics = {change["metric"] for change in ran.target["findings"][0]["metrics"]}
    assert ("peak_ram" in metrics) != is_lean

    shorter = ran.target["other_arguments"][0]
    assert "-p 64" in ran.target["workload"] and "-p 0" in shorter["args"] and shorter["confirming"]
    report = " ".join(cli("report", "last").out.split())
    assert "Each launch" not in report
    assert f"{shorter['args']} in {shorter['launches']} launches, {shorter['confirming']} of them" in report

import platform
import sys

import pytest

from tests.support.kobold_standin import kobold_files, script
from tests.support.published import program

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="by its name"
)


def one_file(version, cost, *edits, flushes=True):
    """Like PyInstaller's, it fills a temporary folder that it would empty only at a clean exit."""
    start = f'import tempfile; tempfile.mkdtemp("_MEI"); print("Welcome to KoboldCpp - Version {version}")\n'
    library = ("ctypes.CDLL(str(folder / name))", f"argparse.Namespace(cost=lambda: {cost})")
    buffering = f"import sys; sys.stdout = open(1, 'w', buffering={1 if flushes else 8192})\n"
    return program(buffering + start + script(f'KcppVersion = "{version}"', library, *edits))


def publish_two(repo, server, name, *edits, flushes=True):
    for minor, cost in ((55, 100), (56, 200)):
        repo.commit("Release", kobold_files() | {"koboldcpp.py": script(f'KcppVersion = "1.{minor}"')})
        repo.git("tag", f"v1.{minor}")
        server.publish(f"v1.{minor}", name, one_file(f"1.{minor}", cost, *edits, flushes=flushes))


def test_a_program_that_keeps_its_output_in_a_buffer_is_measured(repo, server, run, no_compiler):
    publish_two(repo, server, "koboldcpp-linux-x64-nocuda", flushes=False)
    ran = run("compare", "1.55", "1.56", "--gen-tokens", "0")
    assert ran.status == 0 and ran.target["metrics"][0]["change"] == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(("library", "status"), [("koboldcpp_noavx2", 0), ("koboldcpp_cublas", 3)])
def test_the_library_for_old_processors_counts_as_the_cpus(repo, server, run, no_compiler, library, status):
    publish_two(repo, server, "koboldcpp-linux-x64-oldpc", ("koboldcpp_default", library))
    ran = run("compare", "1.55", "1.56", "--asset", "oldpc", "--gen-tokens", "0")
    assert ran.status == status


def test_its_releases_are_checked_by_version_and_leave_nothing_behind(
    repo, server, run, no_compiler, tmp_path
):
    commits = {}
    for minor in range(90, 96):
        files = kobold_files() | {"koboldcpp.py": script(f'KcppVersion = "1.{minor}"')}
        commits[minor] = [repo.commit("Work", files), repo.commit("Release", {"expose.cpp": str(minor)})]
        repo.git("tag", f"v1.{minor}")
        content = one_file("1.90" if minor == 93 else f"1.{minor}", 200 if minor >= 93 else 100)
        server.publish(f"v1.{minor}", "koboldcpp-linux-x64-nocuda", content)
    ran = run("1.90", "1.95", "--metric", "tg32")
    assert ran.blamed == [commits[93] + commits[94]]
    assert any("1.90" in probe.get("skipped", "") for probe in ran.target["probes"])
    assert ran.target["workload"].startswith("koboldcpp --model")
    assert server.requests[0].path.startswith("/repos/LostRuins/koboldcpp/")
    assert not list(tmp_path.rglob("*_MEI"))

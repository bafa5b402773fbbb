"""What a build of KoboldCpp leaves out, and which commits share one."""

import os
import sys
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.support import llama_standin as llama
from tests.support.kobold_standin import kobold_files, script

pytestmark = [
    pytest.mark.usefixtures("cxx_and_make"),
    pytest.mark.skipif(sys.platform != "linux", reason="lean builds need an ELF linker"),
]

# Like the real one, it lists no header.
MAKEFILE = """\
CFLAGS = -fPIC $(shell cat flags.txt)
$(info I CFLAGS: $(CFLAGS))
koboldcpp_default: adapter.o otherarch/sdcpp/images.o otherarch/ttscpp/speech.o
\t$(CC) -shared $^ -o $@.so $(LDFLAGS)
%.o: %.c
\t$(CC) $(CFLAGS) -c $< -o $@
"""
ADAPTER = """#include "tuning.h"
extern int total_img_gens;
int draw_image(void), speech_cost(void);
int sd_generate(void) { return draw_image(); }
int cost(void) { return TUNING + EXTRA + total_img_gens; }
"""
IMAGES = 'int total_img_gens = 0;\nconst char *code_for_images = "";\nint draw_image(void) { return 1; }\n'
SPEECH = "int speech_cost(void) { return 0; }\n"
FILES = kobold_files() | {
    "Makefile": MAKEFILE,
    "flags.txt": "-DEXTRA=0",
    "tuning.h": "#define TUNING 100\n",
    "adapter.c": ADAPTER,
    "otherarch/sdcpp/images.c": IMAGES,
    "otherarch/ttscpp/speech.c": SPEECH,
}


@pytest.fixture
def with_ccache(tool, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(tool('ccache')).parent}")


@pytest.fixture
def compare(repo, cli, tmp_path, with_ccache):
    """Commits the files, and compares two targets there, so that each commit is built on its own."""
    # Two rounds give a figure. A round that starts over for a completed build uses up launches too.
    (tmp_path / "config.toml").write_text("[search]\nmax_launches = 6\n[targets.a]\n[targets.b]\n")
    words = [
        "--target",
        "a",
        "--target",
        "b",
        "--repo",
        repo.path,
        "--model",
        llama.model(tmp_path),
        "--json",
    ]

    def run(files, *options):
        ran = cli("compare", repo.commit("Change", files), *words, *options)
        assert ran.target["metrics"], ran.out

    return run


def libraries():
    return [path.read_bytes() for path in (home() / "builds").rglob("koboldcpp_default.so")]


def have_code_for_images():
    return [b"code_for_images" in library for library in libraries()]


def test_only_a_change_to_what_the_build_read_gives_another(compare):
    compare(FILES)
    compare({"otherarch/sdcpp/images.c": IMAGES.replace("1", "2"), "klite.embd": "<body>"})
    assert have_code_for_images() == [False]

    compare({"tuning.h": "#define TUNING 101\n"})
    assert have_code_for_images() == [False] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"flags.txt": "-DEXTRA=1"}, {"koboldcpp.py": script("# Another")}, {"kcpp_adapters/new.json": "{}"}],
)
def test_what_no_compiler_reads_counts_too(compare, change):
    compare(FILES | {"kcpp_adapters/old.json": "{}"})
    compare(change)

    assert len(libraries()) == 2


@pytest.mark.slow
def test_any_file_counts_if_the_makefile_runs_other_commands(compare):
    generating = MAKEFILE + "adapter.o: generate\ngenerate:\n\tcat *.in > tuning.h\n"

    compare(FILES | {"Makefile": generating, "a.in": "#define TUNING 100\n"})
    compare({"a.in": "#define TUNING 101\n"})

    assert len(set(libraries())) == 2


def test_code_that_does_run_is_added_and_then_counts(compare):
    compare(FILES | {"adapter.c": ADAPTER.replace("EXTRA", "speech_cost()")})
    earlier = set(libraries())
    compare({"otherarch/ttscpp/speech.c": SPEECH.replace("0", "1")})

    assert set(libraries()) - earlier
    assert not any(have_code_for_images())


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--full-builds"], ["--metric", "peak_ram"]])
def test_whole_builds_can_be_asked_for(compare, options):
    compare(FILES, *options)

    assert have_code_for_images() == [True]


def test_a_definition_that_is_not_understood_gives_a_whole_build(compare):
    hidden = IMAGES.replace("int draw_image(void)", "#define DRAW draw_image(void)\n  int DRAW")

    compare(FILES | {"otherarch/sdcpp/images.c": hidden})

    assert have_code_for_images() == [True]


@pytest.mark.slow
def test_ends_that_differ_only_in_code_that_was_left_out_but_runs(repo, cli, tmp_path, with_ccache):
    good = repo.commit("Start", FILES | {"adapter.c": ADAPTER.replace("EXTRA", "speech_cost()")})
    bad = repo.commit("Slow down", {"otherarch/ttscpp/speech.c": SPEECH.replace("0", "200")})

    ran = cli(good, bad, "--first", "--repo", repo.path, "--model", llama.model(tmp_path), "--json")

    assert {tuple(finding["commits"]) for finding in ran.target["findings"]} == {(bad,)}


@pytest.mark.slow
def test_two_probes_are_built_at_once_on_two_cores(repo, cli, tmp_path, with_ccache, monkeypatch):
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "2")
    log = tmp_path / "log"
    slow_unit = f"adapter.o: wait\nwait:\n\techo begin >> {log}; sleep 6; echo end >> {log}\n"
    good = repo.commit("Start", FILES | {"Makefile": MAKEFILE + slow_unit})
    commits = [repo.commit("Tune", {"tuning.h": f"#define TUNING {cost}\n"}) for cost in (101, 200, 201, 202)]

    ran = cli(good, "main", "--first", "--repo", repo.path, "--model", llama.model(tmp_path), "--json")

    assert {tuple(path) for path in ran.blamed} == {(commits[1],)}
    assert log.read_text().split()[:8] == ["begin", "begin", "end", "end"] * 2  # The ends, then two probes.

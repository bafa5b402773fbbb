"""The first lines, 80 columns, the plots and the machine's details."""

import io
import re
import shlex

import pytest
from rich.console import Console
from rich.text import Text

from perfbisect.report.html import render_html
from perfbisect.report.markdown import render_markdown
from perfbisect.report.terminal import CODE, print_result, wrap
from perfbisect.result import Commit, Explanation, Kernel, Probe, Profile, Releases, Result
from perfbisect.system.host import IS_WINDOWS
from tests.support import results
from tests.support.results import BAD, CULPRIT, GOOD, UPSTREAM, change, finding, result, sha, target

LONG = "mul_mat_q<type=12,ncols=1280,scale=4096.5>" * 3 + "x" * 10 + "1234567.25"


def printed(sample, **options):
    out = io.StringIO()
    print_result(sample, Console(file=out, width=80, color_system=None, **options))
    return out.getvalue()


def profiled():
    kernel = Kernel(name=LONG, before=0.1234, after=0.5678, share=0.97, calls_before=12800, calls_after=25600)
    found = Explanation(profile=Profile(metric="tg128", profiler="nsys"), kernels=[kernel])
    return result(target(findings=[finding(explanation=found)]))


def checked():
    slower = change(model="generated:llama-8b-q4_k_m", setting="-fa 1 -d 4096")
    return result(
        target(findings=[finding(slower, parent=GOOD, commits=[BAD])], metrics=[slower]), kind="check"
    )


@pytest.mark.parametrize("name", ["tg128", LONG])
@pytest.mark.parametrize("sample", [*results.SAMPLES, profiled, checked])
def test_a_terminal_gets_every_number_whole_within_its_width(sample, name):
    renamed = Result.model_validate_json(sample().model_dump_json().replace("tg128", name))
    narrow = printed(renamed, force_terminal=True)
    log = printed(renamed)
    assert [line for line in narrow.splitlines() if len(line) > 80] == []
    figures = r"[-+]?\d[\d.]*\d%?(?: → [\d.]*\d)?(?: t/s| ms/T| us\b)?"
    as_table = render_markdown(renamed) if sample is checked else log
    assert set(re.findall(figures, narrow)) <= set(re.findall(figures, log + as_table))
    assert set(re.findall(figures, log)) <= set(re.findall(figures, narrow))


@pytest.mark.skipif(IS_WINDOWS, reason="its shells continue no line with a backslash")
def test_a_long_command_can_be_pasted_from_a_terminal_and_is_one_line_in_a_log():
    sample = result(target(), command=f"perfbisect {GOOD} {BAD} --model 'my  model.gguf' -- -p 512 -n 128")
    shown = printed(sample, force_terminal=True).partition("Reproduce\n")[2].partition("\n\n")[0]
    assert max(map(len, shown.splitlines())) <= 80
    assert shlex.split(shown.replace("\\\n", "")) == shlex.split(sample.command)
    assert sample.command in printed(sample)


@pytest.mark.skipif(IS_WINDOWS, reason="its shells continue no line with a backslash")
def test_a_long_command_within_a_sentence_gets_lines_of_its_own():
    command = f"perfbisect {GOOD} {BAD} --model 'my  model.gguf' --find faster"
    sentence = Text.assemble("  - Run ", (command, CODE), ", and wait.")

    first, *middle, last = (line.plain for line in wrap(sentence, 60, "    "))

    assert (first, last) == ("  - Run", "    and wait.")
    assert shlex.split("\n".join(middle).replace("\\\n", "")) == shlex.split(command)


@pytest.mark.parametrize("width", [24, 40, 60])
@pytest.mark.parametrize("sample", [results.through_upstream, results.swept, profiled])
def test_a_narrow_terminal_loses_no_figure(sample, width):
    out = io.StringIO()
    print_result(sample(), Console(file=out, width=width, color_system=None, force_terminal=True))
    figures = r"[-+]\d+\.\d%|[\d.]+ t/s"
    assert set(re.findall(figures, out.getvalue())) == set(re.findall(figures, printed(sample())))
    assert out.getvalue().replace("\n", "").isprintable()


@pytest.mark.parametrize("sample", [results.culprit, results.compared, results.several_targets, checked])
def test_the_first_lines_name_the_gpu_the_backend_and_the_model(sample):
    text = render_markdown(sample())
    second = text.split("\n\n")[1]
    assert re.search("2 x Example GPU.*CUDA.*generated.*tiny.gguf", second)


def test_both_sides_of_a_comparison_across_targets_are_named():
    sample = results.across_targets()
    sample.targets[0].before_machine = {"backend": "cpu", "cpu": "Xeon"}
    assert re.search("Xeon.*CPU.*plain.*2 x Example GPU.*CUDA.*flash", printed(sample))


@pytest.mark.parametrize(
    ("author", "shown"),
    [
        ("Jane Doe", " by `Jane Doe`"),
        ("@jane", " by `jane`"),
        ("**Jane** <jane@example.org>", " by `Jane`"),
        ("jane@example.org", ""),
    ],
)
def test_an_author_is_named_without_a_mention_or_an_address(author, shown):
    sample = results.through_upstream()
    sample.commits |= dict.fromkeys((CULPRIT, UPSTREAM), Commit(subject="A change", author=author))
    line = render_markdown(sample).splitlines()[0]
    assert f"{CULPRIT}){shown}, through" in line and f"{UPSTREAM}){shown}, changed" in line


def test_figures_are_shown_as_they_are_stored():
    sample = result(target(findings=[finding(change(before=150, after=120))]))
    assert "150 → 120 t/s" in printed(sample).splitlines()[0]


@pytest.mark.parametrize(
    ("backend", "more", "kept"),
    [
        ("cpu", {}, {"compiler", "OMP_NUM_THREADS"}),
        (
            "cuda",
            {},
            {"compiler", "OMP_NUM_THREADS", "toolkit", "CUDA_MODULE_LOADING", "GGML_CUDA_NO_PINNED"},
        ),
        (
            "hip",
            {"releases": Releases(good=GOOD, bad=BAD)},
            {"OMP_NUM_THREADS", "HSA_OVERRIDE_GFX_VERSION", "GGML_CUDA_NO_PINNED"},
        ),
    ],
)
def test_the_details_leave_out_what_cannot_matter(backend, more, kept):
    names = ["compiler", "toolkit", "OMP_NUM_THREADS", "CUDA_MODULE_LOADING", "CUDA_VERSION"]
    names += ["GGML_CUDA_NO_PINNED", "GGML_VK_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"]
    text = printed(result(target(backend=backend, machine=dict.fromkeys(names, "1"), **more)))
    assert {name for name in names if f"- {name}: 1" in text} == kept


def test_neighbours_in_a_long_range_are_a_step_with_labels_and_intervals():
    speeds = {0: 126.3, 250: 126.3, 251: None, 252: 126.3, 253: 101.04, 500: 101.04}
    probes = [
        Probe(commit=sha(n), position=n, values={"tg128": x}, intervals={"tg128": (x - 2, x + 2)})
        if x
        else Probe(commit=sha(n), position=n, skipped="it does not build")
        for n, x in speeds.items()
    ]
    step = change(before=126.3, after=101.04)
    found = finding(step, parent=sha(252), commits=[sha(253)], metrics=[])
    sample = result(target(findings=[found], probes=probes, metrics=[step]), bad=sha(500), commits={})
    page = render_html(sample)
    assert re.findall(r'class="tick".*?>(\S+)<', page) == ["90", "100", "110", "120", "130"]
    labels = re.findall(r"translate\((\S+) .*?>(\w+)<", page)
    assert [name for _, name in labels] == [sha(n)[:9] for n in speeds]
    assert float(labels[4][0]) - float(labels[3][0]) > 100
    assert len(re.findall(r'class="stair.*?" d="M\S+ [\d.]+H[\d.]+V[\d.]+"', page)) == 4
    assert (page.count('class="interval"'), page.count('class="skip"')) == (5, 1)
    chart = render_markdown(sample, chart=True).partition("```mermaid")[2].partition("```")[0]
    assert re.findall(r"(line|bar) \[([\d.]+)", chart) == [
        ("bar", "128.3"),
        ("bar", "126.3"),
        ("bar", "124.3"),
    ]


def test_a_crowded_chart_still_names_the_culprit():
    probes = [Probe(commit=sha(n), position=n, values={"tg128": 100 if n < 30 else 80}) for n in range(200)]
    page = render_html(result(target(probes=probes)))
    names = re.findall(r"translate\(.*?>(\w+)<", page)
    assert "b1030" in names and len(names) < 30
    assert page.count("<circle") == 200

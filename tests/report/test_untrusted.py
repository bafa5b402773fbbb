"""A result may be an upload from a runner that built someone else's code."""

import io
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from perfbisect.report.html import render_html
from perfbisect.report.markdown import cell, code, fence, prose, render_markdown
from perfbisect.report.terminal import print_result
from perfbisect.result import Hunk, Probe, Result
from tests.support import results

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = [
    "@team #12 GH-3 o/r#4 https://x.test/o/r/issues/5 www.x.test &#64;me :x:",
    "` | \\| </details><img src=x> [a](b) ![c](d) **e** $f$ ``` \\",
    "\n\n# h\n```\n- [red]i[/] \x1b[31m\x1b]0;title\x07\x00\x9b\u202e\r\"'",
]
LIVE = re.compile(r"@|[#!]\d|GH-\d|://|www\.")
CHOICES = {"verdict", "kind", "better", "find", "status", "project"}


def spoiled(value, text, key=""):
    """Put `text` into every string of a result. Equal strings stay equal, so all is still rendered."""
    if isinstance(value, dict):
        free = key in ("commits", "machine", "seconds", "values", "other_targets", "largest_possible")
        return {text + name if free else name: spoiled(item, text, name) for name, item in value.items()}
    if isinstance(value, list):
        return [spoiled(item, text) for item in value]
    return text + value if isinstance(value, str) and key not in CHOICES else value


def hostile(sample, text):
    return Result.model_validate(spoiled(sample().model_dump(mode="json"), text))


def inline_tokens(markdown):
    return [child for token in GITHUB.parse(markdown) for child in token.children or ()]


def assert_inert(tokens):
    assert {token.type for token in tokens} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not LIVE.search("".join(token.content if token.type == "text" else " " for token in tokens))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}


@pytest.mark.parametrize("text", HOSTILE)
@pytest.mark.parametrize("sample", results.SAMPLES)
def test_every_string_stays_text_in_a_comment(sample, text):
    markdown = render_markdown(hostile(sample, text), limit=10**6, chart=True, pending={text: text})
    assert_inert(inline_tokens(markdown))
    tokens = GITHUB.parse(markdown)
    assert not {"heading_open", "hr", "blockquote_open", "code_block"} & {token.type for token in tokens}
    for token in tokens:
        if token.type == "html_block":
            assert re.fullmatch(r"<details><summary>[\w ,./=-]+</summary>\n|</details>\n", token.content)
        if token.info == "mermaid":
            assert re.fullmatch(r'(?:[\w\s,.\[\]>-]|"[\w ,./=-]*")+', token.content)
    rows = [line for line in markdown.splitlines() if line.startswith("| ")]
    cells = sum(len(re.findall(r"(?<!\\)\|", row)) - 1 for row in rows)
    assert cells == sum(token.type in ("th_open", "td_open") for token in tokens)


@pytest.mark.parametrize("sample", [results.explained, results.several_targets, results.swept])
def test_every_string_stays_text_on_the_page_and_in_a_terminal(sample):
    text = "".join(HOSTILE)
    page = Page(render_html(hostile(sample, text)))
    clean = Page(render_html(sample()))
    assert page.tags <= clean.tags
    assert page.attributes <= clean.attributes - {"href"}

    out = io.StringIO()
    print_result(hostile(sample, text), Console(file=out))
    assert "[red]i[/]" in out.getvalue() and ":x:" in out.getvalue()
    assert out.getvalue().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "url",
    [
        "javascript:alert(1)//a/b",
        "https://github.com/o/r/issues/1",
        "https://github.com/../r",
        "https://a/b/c)",
    ],
)
def test_only_a_repositorys_address_is_linked(url):
    sample = results.explained()
    sample.web_url = url
    assert_inert(inline_tokens(render_markdown(sample)))


def test_a_path_cannot_lead_a_permalink_elsewhere():
    sample = results.explained()
    sample.targets[0].findings[0].explanation.hunks = [Hunk(path="../../../o/r/issues/1", start=1, lines=1)]
    assert "/blob/" not in render_markdown(sample)


PIECES = st.sampled_from([*"`|\\ *_[]()<>!#@&;-+.~$:\n\u200b1a", "``", "GH-", "www.", "://", "&#64;", "1. "])


@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(PIECES, max_size=12).map("".join))
def test_no_text_gets_out_of_its_quoting(text):
    assert [token.type for token in GITHUB.parse(prose(text).strip())] in (
        [],
        ["paragraph_open", "inline", "paragraph_close"],
    )
    tokens = inline_tokens(prose(text))
    assert_inert(tokens)
    assert "strong_open" not in {token.type for token in tokens}
    assert [token.type for token in inline_tokens(code(text))] == ["code_inline"]
    assert [token.type for token in GITHUB.parse(fence(text))] == ["fence"]
    row = inline_tokens(f"| {cell(text)} | {prose(text, in_table=True)} | end |\n|-|-|-|")
    assert_inert(row)
    assert (row[0].type, row[-1].content) == ("code_inline", "end")


def test_prose_keeps_our_code_spans_and_reads_as_written():
    assert prose("Use `-fa 1`, as @someone said in #12.") == "Use `-fa 1`, as `@someone` said in `#12.`"
    assert prose("n_batch fell by -3.5% (see --budget)") == "n_batch fell by -3.5% (see --budget)"


@pytest.mark.parametrize("number", [0.0, -1.0, 5e-324, 1.7e308, -1.7e308])
@pytest.mark.parametrize("sample", [results.explained, results.through_upstream, results.gradual])
def test_odd_figures_and_missing_commits_still_render(sample, number):
    def flattened(value):
        if isinstance(value, dict):
            return {name: flattened(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(flattened, value))
        return number if isinstance(value, float) else value

    odd = Result.model_validate(flattened(sample().model_dump(mode="json")) | {"commits": {}})
    assert results.BAD[:9] in render_markdown(odd, chart=True)
    assert results.BAD[:9] in render_html(odd)


def test_a_huge_result_fits_with_its_answer():
    sample = results.result(*(results.target(name=f"gpu{n}", notices=["é" * 50_000]) for n in range(30)))
    sample.targets[0].probes = [
        Probe(commit=results.sha(n), position=n, skipped="x" * 999) for n in range(999)
    ]
    sample.commits[results.CULPRIT].subject = "`" * 100_000
    text = render_markdown(sample, chart=True)
    assert len(text.encode()) <= 60_000
    assert results.CULPRIT[:9] in text.splitlines()[0]
    assert "| `gpu29` |" in text

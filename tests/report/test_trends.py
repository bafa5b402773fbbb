"""The page of a watch's trends."""

import re

from perfbisect.report.html import render_trends
from perfbisect.result import Commit, News
from perfbisect.series import Pass, SeriesPoint
from tests.support import results
from tests.support.results import CULPRIT, sha


def watch_pass(number, speed, **more):
    level = SeriesPoint(
        metric="tg128", unit="t/s", better="higher", value=speed, interval=(speed - 1, speed + 1)
    )
    commit = Commit(subject="A change", date=f"2024-01-{number % 28 + 1:02}", label=f"b{number}")
    ends = dict.fromkeys(("start", "tip", "anchor", "measured"), sha(number))
    return Pass(
        target="local", workload="", at="2024-02-01T03:00", commit=commit, levels=[level], **ends, **more
    )


def with_slowdown():
    news = News(kind="slowdown", series="local", at="2024-02-01", commits=[CULPRIT], result=results.culprit())
    return results.result(kind="watch", news=[news])


def page_of(passes):
    return render_trends(results.result(kind="watch", branch="main"), passes, lambda _: True)


def test_a_slowdown_is_marked_between_its_passes_and_links_to_its_row():
    page = page_of([watch_pass(1, 100), watch_pass(2, 100), watch_pass(3, 80, result=with_slowdown())])

    dots = [(float(x), float(y)) for x, y in re.findall(r'cx="(\S+)" cy="(\S+)"', page)]
    [marker] = re.findall(r'class="marker" x1="(\S+)"', page)
    assert dots[1][0] < float(marker) < dots[2][0]
    assert dots[0][1] == dots[1][1] < dots[2][1]
    assert 'href="#step-1"' in page and 'id="step-1"' in page


def test_passes_of_two_setups_are_not_joined():
    old = {"setup": "a", "facts": {"driver": "535"}}
    new = {"setup": "b", "facts": {"driver": "550"}}
    page = page_of([watch_pass(1, 100, **old), watch_pass(2, 100, **old), watch_pass(3, 60, **new)])

    assert page.count('class="stair"') == 1
    assert re.search("<title>.*driver.*535.*550", page)


def test_a_single_pass_is_drawn_and_a_repeated_one_adds_nothing():
    assert page_of([watch_pass(1, 100), watch_pass(1, 100)]).count("<circle") == 1

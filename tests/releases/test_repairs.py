"""What went wrong with a download is never held against the release, and a replaced file is read again."""

import pytest

pytestmark = pytest.mark.usefixtures("no_compiler")


@pytest.fixture(params=["github", "mirror", "folder"])
def put(request, history, server, tmp_path):
    """Publishes one release's file at each kind of host."""
    folder = tmp_path / "releases"
    folder.mkdir()
    place = {"mirror": f"{server.url}/mirror", "folder": folder.as_posix()}.get(request.param)
    if place:
        (tmp_path / "config.toml").write_text(f'[project]\nreleases = "{place}"\n')

    def publish(number, *, cut=None, **facts):
        content = history.archive(number, **facts)[:cut]
        server.publish(f"b{number}", history.name(number), content)
        (folder / history.name(number)).write_bytes(content)

    return publish


def gap(ran):
    return round(ran.target["metrics"][-1]["change"], 2)


@pytest.mark.slow(keep=1)
def test_a_cut_file_is_tried_again(history, run, put):
    put(11)
    put(12, cut=100)
    put(13)
    assert run("b11", "b13").blamed == [history.shas(12, 13)]
    put(12)
    repaired = run("b11", "b13")
    assert repaired.blamed == [history.shas(12)] and "b12" in repaired.err


@pytest.mark.slow(keep=1)
def test_a_replaced_file_is_read_again(run, put, server):
    put(1)
    put(20)
    assert gap(run("compare", "b1", "b20")) == -0.5
    put(20, speed=100.00001)
    assert gap(run("compare", "b1", "b20")) == 0
    assert len(server.downloads("b1-")) <= 1


def test_an_end_that_had_to_move_moves_back(history, run):
    history.publish(11, 13)
    assert run("b11", "b12").target["releases"]["bad"] == history.commits[13]
    history.publish(12)
    assert run("b11", "b12").blamed == [history.shas(12)]


@pytest.mark.parametrize(("status", "allowance"), [(403, 60), (403, 0), (429, 60), (503, 60)])
@pytest.mark.slow(keep=1)
def test_a_refused_download_stops_the_run_and_blames_no_release(history, run, server, status, allowance):
    history.publish(11, 12, 13)
    server.allowance = allowance
    server.refusals[history.name(12)] = status
    refused = run("b11", "b13")
    assert refused.status == 3 and f"status {status}" in refused.target["error"]
    server.refusals.clear()
    assert run("b11", "b13").blamed == [history.shas(12)]


def test_stored_releases_serve_while_their_host_is_down(history, run, server):
    history.publish(1, 20)
    run("compare", "b1", "b20")
    server.refusals = dict.fromkeys(map(history.name, (1, 20)), 503)
    assert gap(run("compare", "b1", "b20", "--fresh")) == -0.5


def test_of_two_tags_on_one_commit_the_one_asked_for_is_fetched(history, run, server, repo, cli):
    history.publish(1, 20)
    repo.git("tag", "b21", "b20")
    server.publish("b21", history.name(21), history.archive(20, speed=25))
    for tag, change in (("b20", -0.5), ("b21", -0.75)):
        ran = run("compare", "b1", tag)
        assert (gap(ran), ran.result["commits"][history.commits[20]]["label"]) == (change, tag)
    run("compare", "b1..b20", "--fresh")
    assert gap(cli("resume", "--json")) == -0.5

"""The set-up guides, followed by their own text: its files, config, commands, tokens and comments."""

import re
import shlex
import textwrap
from collections import defaultdict

import pytest

from perfbisect.cli.main import main
from tests.support import llama_standin as llama
from tests.support.act import ROOT
from tests.support.messages import gives
from tests.support.repos import Repo


def steps(page):
    text = (ROOT / "docs" / page).read_text().replace("ORG/", "org/")
    return dict(re.findall(r"^(\d)\. (.*?)(?=^\S)", text, re.MULTILINE | re.DOTALL))


def blocks(step, language):
    return [textwrap.dedent(block) for block in re.findall(f"```{language}\n(.*?)```", step, re.DOTALL)]


class Reader:
    def __init__(self, act, folder):
        self.act = act
        self.github = act.github
        self.folder = folder
        self.repos = {name: Repo(folder / name) for name in ("org/project", "org/runners")}
        self.settings = defaultdict(lambda: {"variables": {}, "secrets": {}})
        for target in ("h100", "cpu"):
            self.github.set_job(target, conclusion="cancelled", runner=None)

    def follow(self, step, name):
        """`name`: the repository that the step is about."""
        copies = re.findall(r"\| `(workflows/\S+)` \| `(\S+)` \|", step)
        files = {copy: (ROOT / source).read_text() for source, copy in copies}
        configs = blocks(step, "toml")
        if "perfbisect init\n" in blocks(step, "sh"):
            assert main(["init", "--repo", str(self.repos[name].path), "--backend", "cpu"]) == 0
            configs = [(self.repos[name].path / "config.toml").read_text()]
        for config in configs:
            files["config.toml"] = config
            self._serve(re.search(r'repo = "(.*?)"', config)[1])
        self.repos[name].commit("Follow the guide", files)
        for secret, reach in re.findall(r"\| `(\w+_TOKEN)` \| `\S+` \| `(\S+)` \|", step):
            self.github.logins[f"value-of-{secret}"] = "bot-account"
            self.github.reaches[f"value-of-{secret}"] = reach
        for line in "".join(blocks(step, "sh")).splitlines():
            if line.startswith("gh "):
                _, kind, _, key, *rest = shlex.split(line)
                options = dict(zip(rest[::2], rest[1::2], strict=True))
                self.settings[options.get("-R", name)][f"{kind}s"][key] = options.get(
                    "--body", f"value-of-{key}"
                )

    def deliver(self, name, event):
        self.github.reaches["workflow-token"] = name
        return self.act.run(self.repos[name], name, event, runners=False, **self.settings[name])

    def comment(self, step):
        """The step's last comment."""
        text = re.findall("`(/perfbisect .*?)`", step)[-1]
        return self.deliver("org/project", self.github.event(self.github.add_comment("maintainer", text)))

    def _serve(self, url):
        """A project at that address, whose default branch is not master."""
        project = Repo(self.folder / "served" / url.rpartition("/")[2])
        project.git("tag", "b9234", llama.start(project))
        project.git("tag", "b9266", project.commit("Slower", llama.speed(1000, 80)))
        (self.folder / "gitconfig").write_text(f'[url "{project.path.as_uri()}"]\ninsteadOf = {url}\n')
        self.act.env["GIT_CONFIG_GLOBAL"] = self.folder / "gitconfig"


@pytest.fixture
def reader(act, tmp_path):
    return Reader(act, tmp_path)


@pytest.mark.slow
def test_one_repository(reader, github):
    guide = steps("bot-one-repository.md")
    for number in "123":
        reader.follow(guide[number], "org/project")
    log = reader.comment(guide["4"])

    assert len(github.bodies()) == 2, log
    assert gives(github.bodies()[0], ("never", "runner")) and "@maintainer" in github.bodies()[1]
    assert reader.settings["org/project"]["variables"].keys() == {"PERFBISECT_SOURCE"}


@pytest.mark.slow
def test_private_runners(reader, github):
    first = steps("bot-one-repository.md")
    guide = steps("bot-private-runners.md")
    for number in re.findall(r"\d", re.search("by steps (.*?) of", guide["1"])[1]):
        reader.follow(first[number], "org/runners")
    for number, name in zip("1234", ("org/runners", *["org/project"] * 3), strict=True):
        reader.follow(guide[number], name)
    log = reader.comment(guide["5"])

    assert len(github.dispatches) == 1, log
    ((name, workflow, dispatch),) = github.dispatches
    assert (reader.repos[name].path / ".github/workflows" / workflow).exists()
    log = reader.deliver(name, {"inputs": dispatch["inputs"]})
    assert len(github.bodies("bot-account")) == 2, log
    assert gives(github.bodies("bot-account")[0], ("never", "runner"))
    assert github.bodies() == []


@pytest.mark.parametrize(
    ("page", "copying"), [("bot-one-repository.md", "1"), ("bot-private-runners.md", "2")]
)
def test_a_failed_installation_gets_a_reply_unless_a_stranger_asked(reader, github, page, copying):
    guide = steps(page)
    reader.follow(guide[copying], "org/project")
    reader.settings.clear()
    del reader.act.env["PERFBISECT_PYTHON"]

    trying = next(step for step in guide.values() if "Try it" in step)
    log = reader.comment(trying)
    assert len(github.bodies()) == 1, log
    github.permissions.clear()
    reader.comment(trying)

    (reply,) = github.bodies()
    assert "@maintainer" in reply and "/org/project/actions/runs/" in reply

import pytest

from perfbisect.errors import BadInput
from perfbisect.inputs.versions import resolve
from perfbisect.projects.koboldcpp.project import KOBOLDCPP

NAMING = KOBOLDCPP.naming


def state(repo, version, more=""):
    return repo.commit("work", {"koboldcpp.py": f'import os\nKcppVersion = "{version}"\n{more}'})


def test_short_and_untagged_releases(repo, opened):
    state(repo, "1.97")
    tagged = state(repo, "1.97", "# more")
    repo.git("tag", "v1.97")
    started, last = state(repo, "1.104"), state(repo, "1.104", "# more")
    repo.git("checkout", "-q", "-b", "hotfix")
    hotfix = state(repo, "1.105.4")
    repo.git("checkout", "-q", "main")
    repo.merge("hotfix")
    repository = opened(repo)
    wanted = {
        **dict.fromkeys(["97", "1.97.0", "v1.97.", "koboldcpp-1.97.zip", "koboldcpp_cu12.exe 1.97"], tagged),
        **dict.fromkeys(["104", "v104", "kcpp 104", "1.104.0", "KoboldCpp 1.104 (CUDA 12.4)"], started),
        **dict.fromkeys(["105.4", "latest release"], hotfix),
    }
    assert {text: resolve(repository, text, NAMING).sha for text in wanted} == wanted
    found = resolve(repository, "104", NAMING)
    assert "KcppVersion" in found.how and "1.104" in found.how
    assert last[:9] in found.notices[0]
    with pytest.raises(BadInput, match=r"1\.104 or 1\.105\.4"):
        resolve(repository, "1.105", NAMING)


def test_a_version_set_twice_is_the_later_unless_a_fork_set_it(repo, opened):
    *_, again, _ = (state(repo, version) for version in ("1.83", "1.82.2", "1.83", "1.84"))
    repo.git("branch", "concedo_experimental")
    state(repo, "1.83")
    assert resolve(opened(repo), "1.83", NAMING).sha == again


def test_missing_contents_are_passed_over_with_a_notice(repo, opened, lose):
    state(repo, "1.10")
    lost, seen, next_one = state(repo, "1.11"), state(repo, "1.11", "# more"), state(repo, "1.12")
    lose(f"{lost}:koboldcpp.py")
    repository = opened(repo)
    found = resolve(repository, "1.11", NAMING)
    assert found.sha == seen
    assert "koboldcpp.py" in found.notices[0]
    assert resolve(repository, "1.12", NAMING).sha == next_one


def test_a_partial_clone_gets_the_contents_in_one_fetch(repo, opened, tmp_path):
    commits = [state(repo, f"1.{minor}") for minor in range(10, 15)]
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", "-q", "--no-checkout", "--filter=blob:none", repo.path.as_uri(), str(tmp_path / "part"))
    repository = opened(tmp_path / "part")
    assert resolve(repository, "1.12", NAMING).sha == commits[2]
    assert len(list(repository.git_dir.glob("objects/pack/*.pack"))) == 1

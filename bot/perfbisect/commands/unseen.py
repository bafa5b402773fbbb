"""The commits of a range that a run cannot see, since they change only other architectures than its own."""

from collections import Counter
from functools import cache, partial
from typing import NamedTuple

from perfbisect.models.families import family_called
from perfbisect.models.generated import GENERATED, generated_header
from perfbisect.projects.commit_range import CommitRange, matters_anywhere
from perfbisect.projects.project import ArchitectureChange
from perfbisect.quantities import plural

_MOST_NAMED = 5
_MOST_ARCHITECTURES = 3
_LONGEST_SUBJECT = 72


class Unseen(NamedTuple):
    change: ArchitectureChange
    model: str | None  # This --model runs it. It is None unless both ends can load a generated one that does.


def unseen_commits(commits: CommitRange, architecture: str) -> list[Unseen]:
    """Return the commits that a model of this architecture never runs, first those that a family does."""
    find_changes = commits.project.architecture_changes
    if not (find_changes and architecture):
        return []
    changes = find_changes(commits.repository, commits.good, commits.bad, matters_anywhere)
    changes = [change for change in changes if architecture not in change.architectures]
    model_of = cache(partial(loadable_generated_model, commits))
    counts = Counter(name for change in changes for name in change.architectures)
    unseen = []
    for change in changes:
        # With the architecture that most commits change, the fewest models run them all.
        models = map(model_of, sorted(change.architectures, key=lambda name: -counts[name]))
        unseen.append(Unseen(change, next(filter(None, models), None)))
    return sorted(unseen, key=lambda each: each.model is None)


def models_for(unseen: list[Unseen]) -> list[str]:
    """Return the generated models that run these commits. The one that runs the most comes first."""
    counts = Counter(each.model for each in unseen if each.model)
    return [model for model, _ in counts.most_common()]


def notices_of_unseen(unseen: list[Unseen], architecture: str) -> list[str]:
    """Return a notice for each of the first commits, and one for all the rest."""
    notices = []
    for change, model in unseen[:_MOST_NAMED]:
        subject = change.subject.replace("`", "'")
        if len(subject) > _LONGEST_SUBJECT:
            subject = subject[: _LONGEST_SUBJECT - 1] + "…"
        advice = (
            f"`--model {model}` runs it." if model else "`--model twin:MODEL` runs it, with such a model."
        )
        notices.append(
            f"{change.commit[:9]} (`{subject}`) changes only {_listed(change.architectures)}, so a run of "
            f"{architecture} cannot see it. {advice}"
        )
    if rest := unseen[_MOST_NAMED:]:
        counts = Counter(name for each in rest for name in each.change.architectures)
        names = _listed(tuple(name for name, _ in counts.most_common()))
        notice = f"Nor can it see {plural(len(rest), 'further commit')}, of {names}."
        if models := models_for(rest):
            notice += f" For those, try --model with {', '.join(models)}."
        notices.append(notice)
    return notices


def _listed(architectures: tuple[str, ...]) -> str:
    text = ", ".join(architectures[:_MOST_ARCHITECTURES])
    others = len(architectures) - _MOST_ARCHITECTURES
    return f"{text} and {plural(others, 'other architecture')}" if others > 0 else text


def loadable_generated_model(commits: CommitRange, architecture: str) -> str | None:
    """Return the --model of this architecture, or None if none is generated that both ends can load."""
    family = family_called(architecture)
    if not family:
        return None
    lacked_by = commits.project.lacked_by
    header = generated_header(family, family.quant, for_gpu=False)
    if lacked_by and any(lacked_by(commits.repository, end, header) for end in (commits.good, commits.bad)):
        return None
    return GENERATED + family.name

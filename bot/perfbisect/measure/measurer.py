"""The search's `Measurer`, on real builds and launches."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from itertools import compress

from perfbisect.builds.source import Build
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.git.history import sides
from perfbisect.git.trees import Patches, reverted
from perfbisect.journal.records import Launch
from perfbisect.measure.observations import Observations
from perfbisect.measure.probes import ProbePicker
from perfbisect.measure.recheck import EndNowFails, Recheck
from perfbisect.measure.replay import Keep, Replay
from perfbisect.measure.rounds import Rounds, Subject, shuffled
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.stats.protocol import Costs, EndFailed, Node, Purpose, Rewrite, Stage, Trial
from perfbisect.workloads.row_notes import with_renamed_zeros

_CHEAP_BUILD_SECONDS = 30


class JournaledMeasurer:
    """A node is a commit's SHA, or a name that `node` gave, which starts with one."""

    def __init__(
        self,
        runner: Runner,
        commits: CommitRange,
        patches: Patches,
        rounds: Rounds,
        replay: Replay,
        recheck: Recheck,
    ) -> None:
        self.recheck = recheck
        self._is_rechecked = False
        self._runner, self._commits, self._patches = runner, commits, patches
        self._rounds, self._replay, self._source = rounds, replay, runner.builder.source
        self._picker = ProbePicker(runner.builder, patches)
        self._named: dict[Node, Subject] = {}
        self._ends: tuple[Node, ...] = ()
        self._shorter: tuple[str, ...] = ()  # more workload arguments
        self._has_launched = False
        self.seen = Observations()

    def require(self, *ends: Node) -> None:
        """These have to work, so their failures are not journalled: the user may fix the cause.

        A verdict rests on such an experiment, so its stored launches are rechecked before any is replayed.
        """
        self._ends = ends

    def node(
        self, commit: str, *, tree: str | None = None, args: Sequence[str] = (), runner: Runner | None = None
    ) -> Node:
        """Name another tree at a commit, other arguments, or another target."""
        runner = runner or self._runner
        subject = Subject(runner, commit, self._patches.tree(tree or commit), tuple(args), bool(tree))
        terms = runner.launch_key(self._patches), runner.workload.target.name, subject.tree, subject.args
        self._named[name := f"{commit}-{digest(*terms)}"] = subject
        return name

    def build(self, nodes: Sequence[Node]) -> Sequence[bool]:
        def build_now() -> list[tuple[str, str] | None]:
            builds = self._obtain(nodes)
            return [(each.reason, each.log) if isinstance(each, Broken) else None for each in builds]

        def ends_built(failures: Sequence[object]) -> bool:
            return set(self._ends).isdisjoint(compress(nodes, failures))

        failures = self._replay.answer(["build", *nodes], build_now, ends_built)
        if self._source.is_published:
            self._fetch_again(list(compress(nodes, failures)))
        for node, failure in zip(nodes, failures, strict=True):
            self.seen.launches.setdefault(node, 0)
            if failure:
                self.seen.failures[node] = Broken(f"{self._source.failure}: {failure[0]}", failure[1])
        return [not failure for failure in failures]

    def measure(self, nodes: Sequence[Node], purpose: Purpose) -> Mapping[Node, Costs]:
        def launch_now() -> list[Launch]:
            self._has_launched = True
            subjects = zip(nodes, map(self._subject, nodes), strict=True)
            return self._rounds.run(
                {node: replace(it, args=it.args + self._shorter) for node, it in subjects}
            )

        if self._ends and not self._is_rechecked:
            self._recheck_launches()
        launches = self._replay.round(purpose, nodes, launch_now, self._ends_ran)
        self._rounds.remember(launches)
        for node, reason in self._replay.answer(["retried"], self._rounds.take_retried, keep=bool):
            self.seen.failed_launches[node].append(reason)
        launches = self._under_known_names(launches, nodes)
        answers = {launch.node: costs for launch in launches if (costs := self.seen.add(launch))}
        if len(self._ends) > 1 and answers.keys() >= set(self._ends):
            self._runner.progress.speeds = self.seen.speeds(self._ends[0], self._ends[-1])
        return answers

    def shuffled(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return self._replay.answer(["order", *nodes], lambda: shuffled(nodes))

    def shorten(self, metrics: Sequence[str], *, roughly: bool = False) -> None:
        self._shorter = ()
        if metrics and self._ends:
            bad, seen = self._ends[-1], self.seen
            usual = {metric: seen.usual(bad, metric) for metric in seen.costs[bad]}
            self._shorter = self._runner.workload.shorter(
                bad, usual, seen.seconds[bad], metrics, roughly=roughly
            )

    def remembered(self, question: str, ask: Callable[[], str], keep: Keep[str] = lambda _: True) -> str:
        return self._replay.answer([question], ask, keep)

    def rounding(self, node: Node) -> Costs:
        return self.seen.rounding(node)

    def failed_launches(self, node: Node) -> int:
        return len(self.seen.failed_launches[node])

    def zero_rows(self, node: Node) -> Set[str]:
        return self.seen.zeros.get(node, set()) - self.seen.costs.get(node, {}).keys()

    def identical(self, first: Node, second: Node) -> bool:
        def compare_now() -> bool:
            one, other = self._subject(first), self._subject(second)
            if (one.runner, one.args) != (other.runner, other.args):
                return False
            if not (build := self._shared_build(first, second)):
                return False
            # Ends may be equal because the files that differ were not kept, and then neither runs.
            if {first, second} == set(self._ends) or one.runner.may_lack_code(build, one.args):
                return _runs(one) and bool(self._shared_build(first, second))
            return True

        return self._replay.answer(["identical", first, second], compare_now)

    def asset(self, node: Node) -> str:
        """The name that a launched node's build was published under."""
        return self._replay.settled(
            ["asset", node], lambda: getattr(self._subject(node).build(), "asset", "")
        )

    def pick(self, span: Sequence[Node]) -> Node:
        return self._replay.answer(["pick", span[0], span[-1], len(span)], lambda: self._picker.pick(span))

    def sides(self, parent: Node, merge: Node) -> Sequence[Sequence[Node]]:
        if self._source.is_published:
            return []
        return sides(self._commits.repository, parent, merge, self._commits.is_own)

    def rewrites(self, line: Sequence[Node]) -> Sequence[Rewrite]:
        found = self._replay.answer(["rewrites", *line[:2], line[-1]], lambda: self._picker.rewrites(line))
        return [Rewrite(*each) for each in found]

    def without(self, before: Node, after: Node, onto: Node, *, partly: bool = False) -> Node | None:
        if self._source.is_published:
            return None
        tree = reverted(self._commits.repository, onto, before, after, partly)
        if not tree or (partly and tree == self._commits.repository.tree(onto)):
            return None
        return self.node(onto, tree=tree)

    def builds_are_cheap(self) -> bool:
        if self._source.is_published:
            return False  # those that this asks about are reverts
        progress, key = self._runner.progress, self._runner.builder.settings_key
        return self._replay.settled(
            ["cheap"], lambda: progress.usual_build_seconds(key) < _CHEAP_BUILD_SECONDS
        )

    def begun_by_first_release(self) -> bool:
        ends_built = partial(self._replay.has_answered, ["build", self._commits.good, self._commits.bad])
        return not self._replay.settled(["precautions"], lambda: not ends_built())

    def persist(self) -> bool:
        # Reaching this point by replay alone means that the user saw the run give up here, and asked again.
        return not self._has_launched

    def tell(self, event: Stage | Trial) -> None:
        if isinstance(event, Trial):
            self._replay.note(event)
        else:
            self._runner.progress.enter(event, cache(partial(self._candidates, event)))

    def _recheck_launches(self) -> None:
        def subject(node: Node) -> Subject | None:
            """A revert has no name yet when the replay begins."""
            return self._subject(node) if node.isalnum() or node in self._named else None

        try:
            self.recheck.check(self._replay.experiment, subject, self._rounds, self._ends)
        except EndNowFails as error:
            self.seen.add(error.launch)
            raise EndFailed(error.launch.node) from error
        self._is_rechecked = True

    def _fetch_again(self, failed: Sequence[Node]) -> None:
        """A release that was missing or damaged may be whole by now, and asking costs little."""
        if not (failed and self.recheck.is_due):
            return
        with self.recheck.going_on():
            for node in failed:
                if isinstance(self._subject(node).build(), Build):
                    raise self.recheck.outdated(f"{self._commits.label(node)} now has a usable release")

    def _candidates(self, stage: Stage) -> int:
        line = self._commits.line
        if stage.low not in line or stage.high not in line:
            return stage.commits_left
        return len(self._picker.new_builds(line[line.index(stage.low) : line.index(stage.high) + 1]))

    def _under_known_names(self, launches: list[Launch], nodes: Sequence[Node]) -> list[Launch]:
        """The last node goes first, so that metrics are named as at BAD."""
        ordered = sorted(launches, key=lambda launch: -nodes.index(launch.node))
        workload = self._runner.workload
        names = {each.node: workload.known_names(each.metrics, each.settings) for each in ordered}
        if renamed := self._ends and not self._shorter and names.get(self._ends[0]):
            old, new = (name.replace("`", "'") for name in min(renamed.items()))
            self._runner.progress.notice(f"Some metrics changed their names: `{old}` is taken to be `{new}`.")
        return [
            replace(
                each,
                metrics={names[each.node].get(name, name): x for name, x in each.metrics.items()},
                settings=with_renamed_zeros(each.settings, names[each.node]),
            )
            for each in launches
        ]

    def _subject(self, node: Node) -> Subject:
        return self._named.get(node) or Subject(self._runner, node, self._patches.tree(node))

    def _obtain(self, nodes: Sequence[Node]) -> list[Build | Broken]:
        subjects = [self._subject(node) for node in nodes]
        for runner in dict.fromkeys(subject.runner for subject in subjects):
            commits = {subject.tree: subject.commit for subject in subjects if subject.runner is runner}
            runner.obtain(commits, retry_failure=not set(self._ends).isdisjoint(nodes))
        return [subject.build() for subject in subjects]

    def _shared_build(self, first: Node, second: Node) -> Build | None:
        builds = [each for each in self._obtain([first, second]) if isinstance(each, Build)]
        return builds[0] if len(builds) == 2 and builds[0].identity == builds[1].identity else None

    def _ends_ran(self, launches: Sequence[Launch]) -> bool:
        """Raises `BadInput` if one ran without giving the metric that was asked for."""
        ends = [launch for launch in launches if launch.node in self._ends]
        metric = self._runner.workload.options.metric
        if any(launch.failure for launch in ends):
            return False
        for launch in ends:
            if metric and metric not in launch.metrics:
                names = ", ".join(list(launch.metrics)[:20])
                raise BadInput(f"{launch.commit[:9]} gives no metric {metric!r}. It gives: {names}.")
        return True


def _runs(subject: Subject) -> bool:
    try:
        subject.runner.output(subject.tree, subject.commit, subject.args)
    except Broken:
        return False
    return True

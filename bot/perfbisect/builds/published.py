"""Builds that a project has published, in place of a compiler's."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, get_args

from perfbisect.builds.source import Build, BuildContext, BuildInfo, BuildSource
from perfbisect.errors import Broken
from perfbisect.git.naming import Naming
from perfbisect.git.releases import release_tags
from perfbisect.options import Backend
from perfbisect.releases.download import fetched
from perfbisect.releases.hosts import Asset, ReleaseHost, open_host
from perfbisect.releases.platform import Platform


@dataclass(frozen=True)
class PublishedBuild(BuildSource):
    is_published = True
    failure = "has no usable release"
    naming: ClassVar[Naming]
    home_url: ClassVar[str]
    asset: str | None = None  # text that the user wants in each asset's name

    @abstractmethod
    def usual_names(self, tag: str) -> list[str]:
        """All that a release may have for this system, for hosts that give no list."""

    @abstractmethod
    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        """The best first."""

    @abstractmethod
    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        """Puts the asset's files into `context.keep`."""

    @cached_property
    def platform(self) -> Platform:
        return Platform.of(self.target)

    @cached_property
    def host(self) -> ReleaseHost:
        return open_host(self._origin)

    @property
    def tags(self) -> Mapping[str, str]:
        """By commit."""
        return release_tags(self.repository, self.naming)

    def settings(self) -> object:
        return ["published", self._origin, vars(self.platform), self.asset]

    def toolchain(self) -> Mapping[str, str]:
        return {}

    def check(self, commits: Sequence[str]) -> list[str]:
        return [f"Releases for {self.platform} come from {self.host.name}."]

    def build(self, context: BuildContext) -> BuildInfo:
        tag = self.tags.get(context.commit)
        if not tag or context.tree != self.repository.tree(context.commit):
            raise Broken("none was made of it")
        listed = self.host.assets(tag, self.usual_names(tag), context.watcher.notice)
        assets = {each.name: each for each in listed}
        names = self.suitable(tag, assets, self.platform)
        for name in names:
            with fetched(assets[name], context.shell.budget, context.watcher.count) as file:
                if file:
                    origin = f"{tag} {self.host.revision(tag, name) or ''}"
                    return replace(self.install(name, file, context, assets), asset=name, origin=origin)
        # Names that were only guessed say nothing of what else there is.
        lack = self._lacks(tag, [each.name for each in listed if each.is_listed])
        if any(each.may_be_hidden for each in listed):
            lack += ", or the mirror refuses it"
        raise Broken(lack)

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """A host that is out of reach leaves it in use."""
        tag = self.tags.get(build.commit, "")
        stored_tag, _, stored_revision = build.origin.partition(" ")
        if stored_tag not in ("", tag):
            return True
        revision = self.host.revision(tag, build.asset)
        if revision is None:
            return False
        return revision != stored_revision if revision else fresh

    def _lacks(self, tag: str, names: Collection[str]) -> str:
        wanted = f"with {self.asset!r} in its name" if self.asset else f"for {self.target.backend}"
        others = [
            backend
            for backend in get_args(Backend)
            if not self.asset and self.suitable(tag, names, replace(self.platform, backend=backend))
        ]
        advice = f" (it has one for --backend {' or '.join(others)})" * bool(others)
        return f"{tag} has no {self.platform} build {wanted}{advice}"

    @property
    def _origin(self) -> str:
        """A fork under the project's own name has none of its releases. One under another has its own."""
        own = self.repository.web_url or self.home_url
        is_same = own.rpartition("/")[2].lower() == self.home_url.rpartition("/")[2].lower()
        return self.table.releases or (self.home_url if is_same else own)

"""The targets and workloads that a pass covers."""

from dataclasses import dataclass, fields, replace

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.machine.targets import check_devices, resolve_targets
from perfbisect.options import BuildOptions, Options, WorkloadOptions
from perfbisect.series import series_name
from perfbisect.system.secrets import hide


@dataclass(frozen=True)
class Watched:
    target: str
    workload: str
    options: Options

    @property
    def name(self) -> str:
        return series_name(self.target, self.workload)


def watched(config: Config, options: Options) -> tuple[list[Watched], dict[str, str]]:
    """Without --target, those of the config that this machine can serve. Also says why not each other."""
    targets = list(dict.fromkeys(options.target))
    absent = {}
    resolve_targets(config, options)
    for name in () if targets else config.targets:
        try:
            check_devices(*resolve_targets(config, replace(options, target=(name,))))
            targets.append(name)
        except BadInput as error:
            absent[name] = f"Not watched here: {error}"
    if absent and not targets:
        raise BadInput("\n".join(absent.values()))
    machine = _given(options, ["backend", "devices", *(each.name for each in fields(BuildOptions))])
    return [
        Watched(
            f"{target or 'local'} {machine}".strip(), name, replace(own, target=(target,) if target else ())
        )
        for target in targets or [""]
        for name, own in workloads(config, options).items()
    ], absent


def workloads(config: Config, options: Options) -> dict[str, Options]:
    """One that the command describes is named by its options, so that two cron lines keep two series."""
    given = _given(options, [each.name for each in fields(WorkloadOptions)])
    if given or not config.watch.workloads:
        return {given: options}
    tables = config.watch.workloads.items()
    return {name: replace(options, **{**dict(table), "args": tuple(table.args)}) for name, table in tables}


def series_count(config: Config, options: Options) -> int:
    """On all machines together."""
    return max(len(config.targets), 1) * len(workloads(config, options))


def _given(options: Options, names: list[str]) -> str:
    values = {name: getattr(options, name) for name in names}
    given = {name: value for name, value in values.items() if value != getattr(Options(), name)}
    texts = {name: " ".join(map(str, x)) if isinstance(x, tuple) else str(x) for name, x in given.items()}
    return hide(", ".join(f"{name} {text}" for name, text in texts.items()))

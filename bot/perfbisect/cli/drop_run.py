"""perfbisect clean --run: delete one run, and nothing that another needs."""

from contextlib import ExitStack, closing

from perfbisect.cli.space import run_folders
from perfbisect.cli.stored import run_id_of
from perfbisect.errors import BadInput
from perfbisect.journal.journal import Journal
from perfbisect.report.document import one_line, plural
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.ledger import delete, make_folder
from perfbisect.system.locks import locked, try_lock


def drop_run(name: str, *, dry_run: bool) -> tuple[str, list[str]]:
    """Gives the run's id, and what the user is to be told."""
    with closing(Journal(copy=dry_run)) as journal, ExitStack() as held:
        if not dry_run:
            held.enter_context(locked(home(), shared=True))  # against a `clean` that deletes the claims
        # A folder outlives its row when a damaged journal is set aside.
        runs, folders = journal.runs(), [path.name for path in run_folders()]
        run_id = run_id_of(name, runs, folders)
        targets = next((run.target_run_ids for run in runs if run.id == run_id), {})
        free = {each for each in targets.values() if _claim(each, held, dry_run=dry_run)}
        # Read again, since a run that shares a target may have begun before the claim.
        sharers = {
            each: run.id for run in journal.runs() if run.id != run_id for each in run.target_run_ids.values()
        }
        own = {*targets.values()} - {*sharers}
        launches = plural(sum(map(journal.launch_count, own)), "launch")
        notes = [f"{'Would drop' if dry_run else 'Dropped'} run {run_id} and its {launches}. Builds stay."]
        notes += (
            f"The launches on {one_line(target)} stay, as run {sharers[each]} has them too. "
            "The same command reuses them until that run is deleted, unless given --fresh."
            for target, each in targets.items()
            if each in sharers
        )
        # A run holds the claims of all its targets, so one that is free shows that it is not going on.
        if own - free or (targets and not free):
            who = f"Run {run_id}" + ", or one that shares its launches," * (not own)
            if not dry_run:
                raise BadInput(f"{who} is going on. Stop it, or clean up when it has finished.")
            notes.append(f"{who} is going on, so this has to wait.")
        if not dry_run:
            journal.drop_run(run_id, own)
            delete(run_folder(run_id))
        return run_id, notes


def _claim(target_run_id: str, held: ExitStack, *, dry_run: bool) -> bool:
    folder = claim_folder(target_run_id)
    if not dry_run:
        make_folder(folder)
    elif not folder.is_dir():
        return True
    if lock := try_lock(folder):
        held.enter_context(lock)
    return lock is not None

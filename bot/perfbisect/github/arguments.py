"""The workload arguments that a comment may pass, by the name of the program."""

from collections.abc import Sequence

from perfbisect.config import GithubTable
from perfbisect.flags import FlagTable, KnownFlag
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, OPS_FLAGS, SERVER_FLAGS


def allowed_arguments(words: Sequence[str], program: str, table: GithubTable) -> list[str]:
    return _table_of(program).check_comment(words, table.args, table.max_tests)


def is_allowed(flag: str, program: str) -> bool:
    return _table_of(program).comment_may_pass(flag)


def _table_of(program: str) -> FlagTable[KnownFlag]:
    tables: list[FlagTable[KnownFlag]] = [BENCH_FLAGS, SERVER_FLAGS, OPS_FLAGS, KOBOLDCPP_FLAGS]
    return next((table for table in tables if table.program == program), FlagTable(program))

"""Those of a report's flags that a comment could pass."""

from perfbisect.config import GithubTable
from perfbisect.flags import PassingFlags
from perfbisect.inputs.report_workload import Invocation
from perfbisect.options import Options
from perfbisect.projects.koboldcpp.pasted import passing_koboldcpp_flags
from perfbisect.projects.llama_cpp.pasted import passing_llama_cpp_flags


def passing_flags(settings: Invocation, given: Options, table: GithubTable) -> PassingFlags:
    if settings.program == "koboldcpp":
        return passing_koboldcpp_flags(settings.flags, table.args)
    has_models = bool(settings.models)
    return passing_llama_cpp_flags(settings.program, settings.flags, given, table.args, has_models=has_models)

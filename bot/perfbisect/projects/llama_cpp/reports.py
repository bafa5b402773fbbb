"""What llama.cpp's form, tables, logs and commands look like in a bug report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import ConfiguredFlags, FlagTopic, PassingFlags, split_flags
from perfbisect.inputs.mentions import BUILD_NUMBER, WHOLE_HASH
from perfbisect.inputs.report_figures import ReportedRow, ReportedTable
from perfbisect.inputs.report_text import Field, ReportText, TextLine, Vocabulary
from perfbisect.inputs.report_workload import ProjectReader, ReportedCommand
from perfbisect.options import Options
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, SERVER_FLAGS
from perfbisect.projects.llama_cpp.pasted import WORKLOADS, passing_llama_cpp_flags, preset_flags, take_models
from perfbisect.projects.llama_cpp.programs import parser_at, server_at
from perfbisect.projects.names import FLAG_VARIABLE_PREFIX, KOBOLDCPP_PROGRAM, OPS, VARIABLE_PREFIX
from perfbisect.sought import Find

_BENCH = BENCH_FLAGS.program
_SERVER = SERVER_FLAGS.program
_PERPLEXITY = "llama-perplexity"

VOCABULARY = Vocabulary(
    project_names=(r"llama\.cpp",),
    form_headings=(
        (Field.VERSION, "name and version"),
        (Field.FIRST_BAD, "first bad commit"),
        (Field.BACKEND, "ggml backends"),
        (Field.MODEL, "models?"),
        (Field.COMMAND, "command line"),
        (Field.MODULE, r"which llama\.cpp modules do you know to be affected\??"),
        (Field.HARDWARE, "hardware"),
        (Field.OTHER, r"operating systems?|problem description.*|relevant log output"),
        (Field.OTHER, r"(what|which) .{0,80}\?"),
    ),
    other_projects=(
        r"ollama|lm[ -]?studio(?!-community)|llama[-_]cpp[-_]python|node-llama-cpp|llamasharp|gpt4all",
        r"text-?gen(?:eration)?[- ]webui|oobabooga|lemonade|ramalama|unsloth studio|jan\.ai|ik[_-]llama",
        r"local-?ai|llamafile(?! =)",
    ),
    other_owners_of_builds=(r"ik_llama\S*|ollama|lemonade\S*|studio",),
    variable_prefixes=("GGML", VARIABLE_PREFIX),
    flag_variable_prefixes=(FLAG_VARIABLE_PREFIX,),
    benchmark_programs=(_BENCH,),
    tools=("llama-quantize",),
    printed_lines=(
        r"^\W*(?:(?:srv|slot)\b +\w*:|main:)",
        r"\b(?:srv|slot) +\w+: ",
        r"^built with ",
        r"\b(?:eval|load|total) time +=",
    ),
    prompt_speeds=(r"prompt eval time += [^/]*/ +(\d+) tokens.*?(\d+\.\d+) tokens per second",),
    generation_speeds=(r"(?<!prompt) eval time += .*?(\d+\.\d+) tokens per second",),
    prompt_lengths=(r"prompt eval time += +[\d.,]+ ms / +(\d{1,7}) tokens",),
    context_depths=(r"(?:\bpp|\| *pp |@ ?d|(?:n_past|n_prompt_tokens|n_tokens) = +)(\d{4,7})\b",),
    flag_tables=(SERVER_FLAGS, BENCH_FLAGS),
    plumbing_flags=(*SERVER_FLAGS["-m"].spellings, "-hf", "--host", "--port", "-v", "--verbose"),
    device_flags=SERVER_FLAGS["-dev"].spellings,
    context_size_flags=SERVER_FLAGS["-c"].spellings + SERVER_FLAGS["-fitc"].spellings,
    prompt_size_flags=BENCH_FLAGS["-p"].spellings
    + BENCH_FLAGS["-d"].spellings
    + BENCH_FLAGS["-pg"].spellings,
    prompt_text_flags=SERVER_FLAGS["-p"].spellings,
    prompt_file_flags=SERVER_FLAGS["-f"].spellings,
    speculating_arguments=(r"--spec-type (?!none)",),
    tensor_splitting_arguments=tuple(rf"{flag} \S*tensor" for flag in SERVER_FLAGS["-sm"].spellings),
)

# A report's flags and its metrics' settings come in this order of llama-bench's columns.
_COLUMN_ORDER = (
    "ngl n_cpu_moe n_batch n_ubatch threads type_k type_v sm main_gpu nkvo fa ts mmap dev lm embd noh fitt "
    "fitc poll ot nopo"
)
_FLAG_OF_COLUMN = {row.column: row for row in BENCH_FLAGS.rows if row.column}
_COLUMNS = {column: _FLAG_OF_COLUMN[column] for column in _COLUMN_ORDER.split()} | _FLAG_OF_COLUMN
_COLUMN_IN_TEXT = re.compile(rf"(?<![\w-])({'|'.join(_COLUMNS)}) ?= ?\w")
_TEST = re.compile(
    r"(?:pp ?(?P<prompt>\d{1,7}))?\+?(?:tg ?(?P<generated>\d{1,7}))?(?: ?@ ?d(?P<depth>\d{1,7}))?"
)
_SPEED = re.compile(r"\W*(\d{1,7}(?:\.\d{1,6})?)(?![\d,])")
_PLAIN_CELL = re.compile(r"[\w ./@+,?-]{1,60}")

_SURE_SIGN = re.compile(r"\bllama-(server|bench|cli)\b|\bversion: \d+ \(")
_PRESETS = re.compile(r"^\s*\[[^\]\n]+\]\n(?:(?:[ \t]*(?:[\w-]+ *=|[;#\[]).*)?(?:\n|$)){1,300}", re.MULTILINE)
_PRESET_OF_A_MODEL = re.compile(r"^\s*\[(?!\*)", re.MULTILINE)
_SERVER_VARIABLE = re.compile(rf"""\b({FLAG_VARIABLE_PREFIX}\w+)["']?[=:] ?["']?([^\s"']+)""")
_SERVER_LOG = re.compile(r"\b(slot|srv) +\w+:|\b(llama-server|server-\w+|eval time)\b", re.I)
_SPEAKS_OF_A_SERVER = re.compile(r"\b(server(?!:)|llama-cli)\b(?!\S* +-+v)", re.I)
_DENIAL = r"\b(?:no|not|nothing|\w{1,9}n['’]t|fine|normal|unaffected)\b(?! (?:longer )?(?:load|start|fit))"
_BENCH_IS_BLIND = re.compile(rf"llama-bench.{{0,25}}{_DENIAL}|{_DENIAL}.{{0,25}}llama-bench", re.I)
# Of the flags about these subjects, only these prove that a command has what a report means by the word.
_TELLING_FLAGS = {
    FlagTopic.SPECULATION: r"--spec-.*",
    FlagTopic.SAMPLING: r"--(temp.*|top-.|min-p|.*penalty|backend-sampling)",
}


def seems_to_be_meant(report: ReportText) -> bool:
    """Tell whether the report is on llama.cpp's form, or shows one of its programs."""
    return bool(report.field(Field.VERSION) or _SURE_SIGN.search(report.whole))


def tables_in(report: ReportText) -> list[ReportedTable]:
    """Return the Markdown tables of llama-bench and of compare-llama-bench.py."""
    tables: list[ReportedTable] = []
    for has_cells, lines in groupby(enumerate(report.lines), key=lambda each: each[1].text.count("|") > 1):
        if has_cells:
            tables += _tables_in_block(list(lines))
    return [table for table in tables if table.rows]


def _tables_in_block(lines: list[tuple[int, TextLine]]) -> Iterator[ReportedTable]:
    """Yield a table for each column of speeds, since compare-llama-bench.py gives each commit a column."""
    last_line = lines[-1][0]
    headings: list[str] = []
    by_column: dict[int, ReportedTable] = {}
    for number, line in lines:
        cells = [cell.strip(" *`") for cell in line.text.strip().strip("|").split("|")]
        if "test" in map(str.lower, cells):
            yield from by_column.values()
            headings = [cell.lower() for cell in cells]
            speed_columns = [column for column, heading in enumerate(headings) if "t/s" in heading]
            by_column = {column: ReportedTable(number, last_line) for column in speed_columns}
        elif len(cells) == len(headings):
            for column, table in by_column.items():
                if row := _row(headings, cells, cells[column]):
                    table.rows.append(row)
    yield from by_column.values()


def _row(headings: list[str], cells: list[str], speed_cell: str) -> ReportedRow | None:
    values = {}
    for heading, cell in zip(headings, cells, strict=True):
        cell = cell.replace(" mostly ", " ")  # Older builds name a model so.
        if cell:
            # A setting that cannot be shown safely is still known to be there.
            values[heading] = cell if _PLAIN_CELL.fullmatch(cell) else "?"
    test = values.get("test", "")
    speed = _SPEED.match(speed_cell)
    if not test.startswith(("pp", "tg")) or not _TEST.fullmatch(test) or not speed or not float(speed[1]):
        return None
    settings = {flag.setting: values[column] for column, flag in _COLUMNS.items() if column in values}
    return ReportedRow(test, float(speed[1]), values.get("model"), values.get("backend"), settings)


def _bench_args(tables: Sequence[ReportedTable]) -> list[str]:
    """Return the flags that make llama-bench print every row of the tables that gives its sizes."""
    rows = [row for table in tables for row in table.rows if row.test not in ("pp", "tg")]
    values = {}
    for flag in _COLUMNS.values():
        values[flag.name] = [row.settings[flag.setting] for row in rows if flag.setting in row.settings]
    tests = list(filter(None, (_TEST.fullmatch(row.test) for row in rows)))
    if tests:
        values["-p"] = [test["prompt"] for test in tests if not test["generated"]] or ["0"]
        values["-n"] = [test["generated"] for test in tests if not test["prompt"]] or ["0"]
    if any(test["depth"] for test in tests):
        values["-d"] = [test["depth"] or "0" for test in tests]

    args = []
    for name, own_values in values.items():
        if own_values:
            args += [name, ",".join(dict.fromkeys(own_values))]
    combined = [
        f"{test['prompt']},{test['generated']}" for test in tests if test["prompt"] and test["generated"]
    ]
    for sizes in dict.fromkeys(combined):
        args += ["-pg", sizes]
    return args


class LlamaReportReader(ProjectReader):
    # Three digits after a b are a graphics card or a chipset.
    version_patterns = (
        rf"\b(?P<hash>{WHOLE_HASH}) \(b?(?P<build>\d{{1,5}})\)",
        rf"(?<!#)(?<!pr[ -])\bb?(?P<build>\d{{1,5}})(?: \(|,? \(?commit:? )(?P<hash>{WHOLE_HASH})\)?",
        rf"(?<![a-z0-9])b(?P<build>\d{{1,5}})-(?P<hash>{WHOLE_HASH})",
        r"(?<![a-z0-9])b(?P<build>\d{4,5})(?![a-z0-9])",
        rf"\b(?:build|version|release|tag|llama|llama\.cpp)s?[ :=#*`-]{{1,4}}v?(?P<build>{BUILD_NUMBER})",
        r"\b0\.0\.(?P<build>\d{4,5})\b",
    )
    subjects_without_flags = (FlagTopic.KERNELS,)

    def invocations(self) -> list[ReportedCommand]:
        invocations = [
            ReportedCommand(command.program, split_flags(command.args), command=command)
            for command in self.commands()
            if command.program != KOBOLDCPP_PROGRAM
        ]
        if not invocations:
            invocations = self._invocations_of_tables()
        if not invocations:
            invocations = [ReportedCommand(program="")]
        for invocation in invocations:
            self._complete(invocation)
        return invocations

    def passing_flags(
        self, invocation: ReportedCommand, given: Options, configured: ConfiguredFlags
    ) -> PassingFlags:
        has_models = bool(invocation.models)
        return passing_llama_cpp_flags(
            invocation.program, invocation.flags, given, configured, has_models=has_models
        )

    def is_known(self, flag: str) -> bool:
        flag = flag.replace("_", "-")
        for commit in (self.bad, self.history.newest):
            with suppress(Broken):
                if server_at(self.history.repository, commit).offers(flag):
                    return True
        return self._bench_takes(flag)

    def shared_name(self, flag: str) -> str:
        return SERVER_FLAGS.passed_name(flag)

    def stands_for(self, word: str, subjects: Sequence[FlagTopic]) -> bool:
        for subject in subjects:
            is_about = SERVER_FLAGS.is_about(word, subject) or BENCH_FLAGS.is_about(word, subject)
            if is_about and re.fullmatch(_TELLING_FLAGS.get(subject, ".*"), word):
                return True
        return False

    def objection_to(self, invocation: ReportedCommand, find: Find) -> str | None:
        if invocation.program == _PERPLEXITY and find == "output":
            return None  # It is the program that compares the outputs.
        if invocation.program == OPS or invocation.program not in WORKLOADS:
            return f"The report ran {invocation.program}, which --from does not run."
        if invocation.is_benchmark and any(map(_BENCH_IS_BLIND.search, self.report.sentences)):
            return "The report seems to say that llama-bench does not show it."
        return None

    def flags_named_otherwise(self, text: str) -> list[str]:
        """Return the flags that are written like a column of llama-bench, as in `fa=1`."""
        return [_COLUMNS[column].name for column in _COLUMN_IN_TEXT.findall(text)]

    def _bench_takes(self, flag: str) -> bool:
        try:
            return flag in parser_at(self.history.repository, self.bad).names
        except Broken:
            return False

    def _invocations_of_tables(self) -> list[ReportedCommand]:
        """Return one for each set of columns, since a setting has a column only if it is not the default."""
        by_columns = defaultdict[frozenset[str], list[ReportedTable]](list)
        for table in self.tables:
            by_columns[frozenset(table.rows[0].settings)].append(table)
        notice = "The report has no command, so the flags are read from its tables."
        invocations = []
        for tables in by_columns.values():
            if args := _bench_args(tables):
                invocations.append(ReportedCommand(_BENCH, split_flags(args), notices=[notice]))
        return invocations

    def _complete(self, invocation: ReportedCommand) -> None:
        """Fill in the program, add the settings that stand outside the command, and set the models apart."""
        if not invocation.program:
            flags = [flag.name for flag in invocation.flags]
            if not flags:
                # Without a command, the user has to give the flags that the text names.
                flags = self.flags_in(self.report.prose)
            invocation.program = self._likely_program(flags)
        invocation.is_benchmark = invocation.program == _BENCH
        if not invocation.is_benchmark:
            with suppress(Broken):
                self._add_presets(invocation)
                self._add_variables(invocation)
        invocation.flags, invocation.models = take_models(invocation.flags, is_bench=invocation.is_benchmark)

    def _likely_program(self, flags: Sequence[str]) -> str:
        """Return the program that is meant. In doubt it is the server, which runs all that the other does."""
        report = self.report
        words = re.findall(r"[\w-]+", f"{report.title}\n{report.field(Field.MODULE)}")
        programs = (self.command_reader.program_named(word) for word in words if "-" in word)
        named = [program for program in programs if program]
        if named and not set(named) & {_BENCH, _SERVER, "llama-cli"}:
            return named[0]
        if not all(map(self._bench_takes, flags)):
            return _SERVER
        if set(named) == {_BENCH} or (flags and _bench_args(self.tables)):
            return _BENCH
        has_presets = _PRESETS.search(report.whole) or _SERVER_VARIABLE.search(report.whole)
        is_spoken_of = _SERVER_LOG.search(report.whole) or _SPEAKS_OF_A_SERVER.search(report.prose)
        if named or flags or has_presets or is_spoken_of:
            return _SERVER
        return _BENCH

    def _add_presets(self, invocation: ReportedCommand) -> None:
        presets = _PRESETS.search(self.report.whole)
        if not presets:
            return
        if notice := self._add_settings(invocation, presets[0]):
            invocation.has_several_presets = len(_PRESET_OF_A_MODEL.findall(presets[0])) > 1
            invocation.flags = [flag for flag in invocation.flags if flag.name != "--models-preset"]
            invocation.notices.append(notice)

    def _add_variables(self, invocation: ReportedCommand) -> None:
        """Add a container's variables as flags. They are the keys of a preset too."""
        if variables := _SERVER_VARIABLE.findall(self.report.whole):
            self._add_settings(invocation, "\n".join(f"{name} = {value}" for name, value in variables))

    def _add_settings(self, invocation: ReportedCommand, presets: str) -> str | None:
        """Put a preset's flags before the others. Return a notice of that, or None if it is no preset."""
        source = server_at(self.history.repository, self.bad)
        try:
            flags, notice = preset_flags(presets, None, source)
        except BadInput:
            return None
        if not any(flag.name in source.options for flag in flags):
            return None
        invocation.flags = [*flags, *invocation.flags]
        return notice

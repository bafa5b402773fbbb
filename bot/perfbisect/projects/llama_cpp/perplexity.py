"""llama.cpp's output check: the perplexity of a few chunks of a fixed text, with the user's flags."""

import math
import re
import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import BadInput, Broken
from perfbisect.models.header import header_of
from perfbisect.projects.ggml_runtime import check_offload, program_command, without_folder
from perfbisect.projects.llama_cpp.bench_flags import asked_flags
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, SERVER_FLAGS
from perfbisect.projects.llama_cpp.perplexity_flags import Case, bench_cases, passed_at
from perfbisect.projects.llama_cpp.programs import parser_at, perplexity_at
from perfbisect.projects.llama_cpp.server_flags import parse_flags
from perfbisect.search.outputs import Rounding
from perfbisect.system.shell import Shell
from perfbisect.workloads.prompt_text import words_text
from perfbisect.workloads.workload import Reading, Workload, converses, notices_by_commit

_CONTEXT_ON_CPU = 64
_CONTEXT_ON_GPU = 512
_LEAST_CONTEXT = 32
_USUAL_BATCH = 2048
_MOST_CHUNKS = 4
# A longer context gets fewer chunks, so that a pass has about this many tokens at most.
_TOKENS_OF_A_PHASE = {"pp": 2048, "tg": 512}
_PHASE_LABELS = {"pp": "in batches", "tg": "token by token"}
_MOST_CHARACTERS_A_TOKEN = 16
_SENTENCE = "A river runs down from the hills and the people of the town count {} boats on the water. "
_TEXT_FILE = "text.txt"
# Each chunk prints the running figure, also when it is not a number and no final estimate follows.
_RUNNING_FIGURE = re.compile(r"\[\d+\](-?(?:\d+\.\d+|nan|inf))[()\w]*,")
_LARGEST_EXPONENT = 700
# Each is two or three times the most by which a harmless change moved a chunk. See docs/llama-cpp.md.
_ROUNDING_WHEN_TRAINED = 0.1
_ROUNDING_WHEN_RANDOM = 0.05
_ROUNDING_WHEN_DENSE = 0.005


class _Sizes(NamedTuple):
    """The tokens that the user asked for. None leaves a phase's to the check, and 0 leaves the phase out."""

    prompt: int | None
    generated: int | None
    depth: int = 0


class _Pass(NamedTuple):
    """One start of the program."""

    phase: str
    label: str
    context: int
    chunks: int
    words: list[str]
    layers: int


class Perplexity(Workload):
    """Runs the text in batches and token by token, since prompts and generation have their own kernels."""

    revision = 2
    source_folders = ("tools/perplexity/", "examples/perplexity/")

    @abstractmethod
    def _cases(self, tree: str, args: Sequence[str]) -> list[Case]:
        """Return the combinations of flags that these arguments of the benchmark stand for."""

    def _sizes(self, tree: str) -> _Sizes:
        return _Sizes(self.options.prompt_tokens, self.options.gen_tokens)

    @property
    def rounding(self) -> Rounding:
        model = self.model
        if not model or model.weights == "trained":
            return Rounding(numbers=_ROUNDING_WHEN_TRAINED)
        # In this shape the layers add little to the embedding, and rounding cannot choose another expert.
        is_plain = (model.weights, model.architecture) == ("generated", "llama")
        if is_plain and not header_of([model.path], with_weights=False).count("expert_count"):
            return Rounding(numbers=_ROUNDING_WHEN_DENSE)
        return Rounding(numbers=_ROUNDING_WHEN_RANDOM)

    def check(self, commits: Sequence[str]) -> list[str]:
        changes = {}
        for commit in commits:
            try:
                self._passes(commit)
                flags = self._cases(commit, self.options.args)[0].flags
                left_out = ", ".join(passed_at(self.repository, commit, self.target, flags).left_out)
            except Broken as error:
                raise BadInput(f"At {commit[:9]}, {error}.") from error
            changes[commit] = [f"llama-perplexity runs without {left_out}"] if left_out else []
        return notices_by_commit(changes)

    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        passes = self._passes(build.tree, args)
        source = perplexity_at(self.repository, build.tree)
        command = program_command(self, build, source.program)
        if not Path(command[0]).exists():
            raise Broken(f"{build.asset or 'the build'} has no {source.program}")
        if source.hides_loading:
            command += ["-lv", "4"]
        shell = shell.loading_from(build.folder)
        # The program refuses a text of less than two contexts, and a spare chunk may be needed.
        tokens = max(each.context * (each.chunks + 1) for each in passes)
        lines = []
        with tempfile.TemporaryDirectory(dir=build.folder) as folder:
            text = Path(folder) / _TEXT_FILE
            text.write_bytes(self._text(tokens).encode())
            command += ["-f", str(text.relative_to(build.folder))]
            for each in passes:
                running = self._run(each, command, build, shell, timeout)
                figures = " ".join(f"{figure:.6e}" for figure in _of_each_chunk(running))
                lines.append(f"perplexity {each.label}: {figures}")
        return Reading(output="\n".join(lines))

    def identity(self, patch_texts: Sequence[bytes]) -> list[object]:
        return [*super().identity(patch_texts), {"check": "perplexity"}]

    def describe(self, commit: str) -> str:
        start = [perplexity_at(self.repository, commit).program, "-m", self.model_name, "-f", _TEXT_FILE]
        commands = []
        for each in self._passes(commit):
            words = [*start, *map(without_folder, each.words), "--chunks", str(each.chunks)]
            commands.append(shlex.join(words))
        return " && ".join(commands)

    def tokens(self, commit: str) -> dict[str, int]:
        tokens = dict.fromkeys(_TOKENS_OF_A_PHASE, 0)
        for each in self._passes(commit):
            tokens[each.phase] += each.context * each.chunks
        return tokens

    def _passes(self, tree: str, args: Sequence[str] = ()) -> list[_Pass]:
        sizes = self._sizes(tree)
        usual = _CONTEXT_ON_CPU if self.target.backend == "cpu" else _CONTEXT_ON_GPU
        context = max(sizes.prompt or usual, sizes.generated or 0, _LEAST_CONTEXT) + sizes.depth
        passes: list[_Pass] = []
        for case in self._cases(tree, [*self.options.args, *args]):
            passed = passed_at(self.repository, tree, self.target, case.flags)
            batches = {}
            if sizes.prompt != 0 or sizes.depth or sizes.generated == 0:
                batches["pp"] = self._batch(case, context)
            if sizes.generated != 0:
                batches["tg"] = 1
            for phase, batch in batches.items():
                sequences = max(batch // context, 1)
                wanted = min(_TOKENS_OF_A_PHASE[phase] // context, _MOST_CHUNKS)
                chunks = max(wanted // sequences, 1) * sequences
                words = ["-c", str(context), "-b", str(batch), *passed.words]
                label = f"{_PHASE_LABELS[phase]} {case.label}".strip()
                passes.append(_Pass(phase, label, context, chunks, words, passed.layers))
        return passes

    def _batch(self, case: Case, context: int) -> int:
        """Return the tokens of a batch. Since March 2024, each context in it is a sequence of its own."""
        sequences = min(self.options.concurrency or case.flags.count("-np") or 1, _MOST_CHUNKS)
        batch = min(case.flags.count("-b") or _USUAL_BATCH, context * sequences)
        return batch if batch < context else batch - batch % context

    def _text(self, tokens: int) -> str:
        """Return a text of at least so many tokens."""
        if self.prompt_text:
            length = tokens * _MOST_CHARACTERS_A_TOKEN
            return (self.prompt_text * math.ceil(length / len(self.prompt_text)))[:length]
        if self.model and self.model.weights != "trained":
            return words_text(tokens, 0)
        # Rounding moves a trained model's figures much further on words that it cannot predict.
        sentences = tokens // len(_SENTENCE.split()) + 1
        return "".join(_SENTENCE.format(number * number) for number in range(sentences))

    def _run(
        self, asked: _Pass, command: list[str], build: Build, shell: Shell, timeout: float
    ) -> list[float]:
        """Return the running perplexity after each chunk."""
        program = perplexity_at(self.repository, build.tree).program
        # The program may exit before its logger has printed the last figure. A spare chunk gives it time.
        for chunks in (asked.chunks, asked.chunks + 1):
            words = [*command, *asked.words, "--chunks", str(chunks)]
            finished = shell.run(words, build.folder, timeout=timeout).checked(program)
            figures = _RUNNING_FIGURE.findall(finished.stdout)
            if len(figures) >= asked.chunks:
                check_offload(finished.stdout + finished.stderr, self.target, asked.layers)
                return [float(figure) for figure in figures[: asked.chunks]]
        raise Broken(f"{program} printed {len(figures)} of {asked.chunks} perplexities", finished.log)


class BenchPerplexity(Perplexity):
    """The check that goes with llama-bench."""

    flag_table = BENCH_FLAGS

    def _cases(self, tree: str, args: Sequence[str]) -> list[Case]:
        return bench_cases(parser_at(self.repository, tree), args)

    def _sizes(self, tree: str) -> _Sizes:
        """Take the largest of each size. A test of both phases, such as `-pg 512,128`, counts for each."""
        asked, _ = asked_flags(parser_at(self.repository, tree), self.options.args)
        pairs = [pair.partition(",") for pair in (*asked.get("-pg", ()), *asked.get("-gp", ()))]
        prompt = _largest([*asked.get("-p", ()), *(pair[0] for pair in pairs)])
        generated = _largest([*asked.get("-n", ()), *(pair[2] for pair in pairs)])
        return _Sizes(
            self.options.prompt_tokens if prompt is None else prompt,
            self.options.gen_tokens if generated is None else generated,
            _largest(asked.get("-d", ())) or 0,
        )


class ServerPerplexity(Perplexity):
    """The check that goes with llama-server."""

    flag_table = SERVER_FLAGS

    def _cases(self, tree: str, args: Sequence[str]) -> list[Case]:
        if self.options.workload == "embeddings":
            raise Broken("the output check is a perplexity, which says nothing of embeddings")
        return [Case(parse_flags(args))]

    def check(self, commits: Sequence[str]) -> list[str]:
        return [
            "The output is checked by llama-perplexity, and no request is sent. So this run cannot show a "
            "fault in the server's own code, its sampling, a chat template or a reused prompt.",
            *super().check(commits),
        ]

    def shown_args(self) -> tuple[str, ...]:
        return parse_flags(self.options.args, converses=converses(self.options)).shown()


def _largest(values: Sequence[str]) -> int | None:
    """Return the largest number in llama-bench's values, some of which may be ranges such as `64-512*2`."""
    return max(map(int, re.findall(r"(?<![+*\d])\d+", " ".join(values))), default=None)


def _of_each_chunk(running: Sequence[float]) -> list[float]:
    """Return each chunk's own perplexity. In the running one, the errors of several chunks cancel."""
    totals = [count * math.log(max(figure, 1)) for count, figure in enumerate(running, 1)]
    return [math.exp(min(total - earlier, _LARGEST_EXPONENT)) for earlier, total in pairwise([0, *totals])]

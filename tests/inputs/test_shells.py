import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfbisect.projects.kinds import read_command
from perfbisect.system.secrets import shown_command

ARGS = ("-c", "4096", "-ot", r"blk\.(1|2)\.=CPU", "--json", '{"a": 1}')
SH = r"""
X=1 ./llama-server -c 4096 \
  -ot 'blk\.(1|2)\.=CPU' \
  --json "{\"a\": 1}" 2>&1 | tee log
---
me@box:~/src$ export X=1
$ bin/llama-server -c 4096 # small
  -ot "blk\.(1|2)\.=CPU" --json '{"a": 1}'
loading model
---
X=1 N=4096; llama serve -c $N -ot ‘blk\.(1|2)\.=CPU’ —json '{"a": 1}' &
---
docker run --name llama-server -e X=1 ghcr.io/ggml-org/llama.cpp:server-cuda \
  -c 4096 -ot 'blk\.(1|2)\.=CPU' --json '{"a": 1}'
"""
CMD = r"""
set X=1
C:\bin\llama-server.exe -c 4096 ^
  -ot "blk\.(1|2)\.=CPU" ^
  --json "{\"a\": 1}"
---
set "X=1" && llama-server.exe -c 4096 -ot blk\.(1|2)\.=CPU --json "{""a"": 1}" > log
"""
POWERSHELL = r"""
$env:X = "1"; & "C:\My Files\llama-server.exe" `
  -c 4096 -ot 'blk\.(1|2)\.=CPU' `
  --json "{`"a`": 1}"
"""


@pytest.mark.parametrize("ending", ["\n", " \r\n"])
@pytest.mark.parametrize("text", "---".join([SH, CMD, POWERSHELL]).split("\n---"))
def test_every_shell_gives_the_same_command(text, ending):
    command = read_command([text.replace("\n", ending)])
    assert (command.program, command.variables, command.args) == ("llama-server", {"X": "1"}, ARGS)


@pytest.mark.parametrize(
    ("words", "program"),
    [
        ([".llama-bench.exe"], "llama-bench"),  # what sh leaves of .\llama-bench.exe
        (["C:toolsllama-cli.exe", "^"], "llama-cli"),
        (["./main", " "], "llama-cli"),
        (["build/bin/server"], "llama-server"),
        (["cd", "llama-server", "&&", "time", "./llama-completion"], "llama-completion"),
        (["python3", "koboldcpp.py"], "koboldcpp"),
        (["./koboldcpp-linux-x64-cuda1210"], "koboldcpp"),
        (["docker", "run", "--entrypoint", "/app/llama-bench", "x/llama.cpp:server"], "llama-bench"),
        (["podman", "run", "x/llama.cpp:full-vulkan", "--run"], "llama-cli"),
        ([], ""),
    ],
)
def test_the_program_among_words_that_a_shell_has_split(words, program):
    command = read_command([*words, " -t", "2"])
    assert (command.program, command.args) == (program, ("-t", "2"))


@pytest.mark.parametrize("given", [["-r", ">", "-a", "|", "-t", "2"], ["-r '>' -a \"|\" -t 2; ls -l"]])
def test_a_quoted_operator_is_a_value(given):
    command = read_command(given)
    assert (command.args, command.has_later_flags) == (("-r", ">", "-a", "|", "-t", "2"), len(given) == 1)


def test_a_file_whose_name_has_spaces_is_one_word():
    assert read_command(["my own.kcpps"]).args == ("my own.kcpps",)
    assert read_command(["koboldcpp.exe my.kcpps"]).args == ("my.kcpps",)


def test_a_secret_is_hidden_in_flags_that_are_one_word():
    assert shown_command(["--", "-c 1 --api-key hunter2 -t 2"]) == "-- '-c 1 --api-key *** -t 2'"


def test_a_flags_value_is_no_program():
    assert read_command(["--alias", "llama-server"]).args == ("--alias", "llama-server")


@given(st.text(alphabet="\\^`\"' \n=-#$%;ax", max_size=40))
def test_any_text_is_read(text):
    assert read_command([f"llama-server -t 2\n{text}"]).args[:2] == ("-t", "2")

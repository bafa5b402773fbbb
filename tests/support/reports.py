"""The makings of bug reports. They are written for the tests."""

FORM = """# Misc. bug: {title}

### Name and Version

{version}
built with GNU 13.3.0 for Linux x86_64, on a B580 board

### Which llama.cpp modules do you know to be affected?

{module}

### Command line

```shell
{command}
```

### Problem description & steps to reproduce

{text}

### First Bad Commit

{first_bad}
"""
TABLE = """
| model         | backend | ngl | fa |   test |           t/s |
| ------------- | ------- | --: | -: | -----: | ------------: |
| llama 7B Q8_0 | CPU     |  20 |  1 |  pp256 | 990.10 ± 1.20 |
| llama 7B Q8_0 | CPU     |  20 |  1 |   tg16 |  {tg} ± 0.30 |
"""


def form(**fields):
    blank = {"title": "It has become slow", "version": "b1008", "first_bad": "_No response_"}
    return FORM.format_map(dict.fromkeys(("module", "command", "text"), "") | blank | fields)

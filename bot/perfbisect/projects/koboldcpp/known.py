"""The spellings of koboldcpp.py's flags, for the reader of bug reports."""

from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS, BackendFlag, SettingFlag

SPELLINGS = {
    spelling: row.name
    for row in KOBOLDCPP_FLAGS.rows
    if isinstance(row, SettingFlag)
    for spelling in row.spellings
    if spelling.startswith("-")
}
BACKEND_FLAGS = [x for row in KOBOLDCPP_FLAGS.rows if isinstance(row, BackendFlag) for x in row.spellings]

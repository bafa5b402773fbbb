# Sets up .venv and runs the tests that need no POSIX shell. Arguments go to pytest.
$ErrorActionPreference = "Stop"
Push-Location "$PSScriptRoot/.."
try {
    $python = ".venv/Scripts/python.exe"
    if (-not (Test-Path $python)) { python -m venv .venv }
    & $python -m pip install --quiet --editable ".[test]"
    if ($LASTEXITCODE -eq 0) { & $python -m pytest --numprocesses auto tests/system tests/releases tests/search @args }
    exit $LASTEXITCODE
} finally {
    Pop-Location
}

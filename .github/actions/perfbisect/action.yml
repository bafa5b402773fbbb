# Copy to .github/actions/perfbisect/, together with requirements.txt.
name: perfbisect
description: Install perfbisect and run one step of the bot.

inputs:
  step:
    description: One that `perfbisect github --help` lists.
    required: true
  source:
    description: >-
      What pip installs, such as git+https://HOST/OWNER/perfbisect@COMMIT.
      May be empty in a repository that holds perfbisect itself.
    default: ""

outputs:
  plan:
    description: What the gate accepted; empty if there is nothing to run.
    value: ${{ steps.step.outputs.plan }}
  matrix:
    description: One entry for each target.
    value: ${{ steps.step.outputs.matrix }}
  replied:
    description: Is true if the step failed and has said so on the issue.
    value: ${{ steps.step.outputs.replied }}

runs:
  using: composite
  steps:
    # A runner that has perfbisect already names its interpreter in PERFBISECT_PYTHON.
    - shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        # The installation needs no token.
        GITHUB_TOKEN: ""
        PERFBISECT_ISSUES_TOKEN: ""
        PERFBISECT_DISPATCH_TOKEN: ""
      run: |
        [ -z "${PERFBISECT_PYTHON:-}" ] || exit 0
        if [ -z "$SOURCE" ] && [ ! -d bot/perfbisect ]; then
          echo "::error::Set the repository variable PERFBISECT_SOURCE to git+URL@COMMIT of perfbisect."
          exit 1
        fi
        python=python3 programs=bin
        if [ "${RUNNER_OS:-}" = Windows ]; then python=python programs=Scripts; fi
        "$python" -I -m venv "$RUNNER_TEMP/perfbisect-venv"
        pip="$RUNNER_TEMP/perfbisect-venv/$programs/pip"
        "$pip" install --quiet --require-hashes --only-binary :all: -r "$GITHUB_ACTION_PATH/requirements.txt"
        # With no index, this fails if requirements.txt is too old for that perfbisect.
        "$pip" install --quiet --no-index --no-build-isolation -- "${SOURCE:-.}"
    # With exec, cancelling the run reaches perfbisect and not just the shell.
    - id: step
      shell: bash
      env:
        STEP: ${{ inputs.step }}
      run: |
        programs=bin
        if [ "${RUNNER_OS:-}" = Windows ]; then programs=Scripts; fi
        exec "${PERFBISECT_PYTHON:-$RUNNER_TEMP/perfbisect-venv/$programs/python}" -P -m perfbisect github "$STEP"

# Copy to .github/actions/perfbisect/action.yml.
name: perfbisect
description: Install perfbisect and run one step of the bot.

inputs:
  step:
    description: gate, relay, bisect, watch or report.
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

runs:
  using: composite
  steps:
    # A runner that has perfbisect already names its interpreter in PERFBISECT_PYTHON.
    - shell: bash
      env:
        SOURCE: ${{ inputs.source }}
      run: |
        [ -z "${PERFBISECT_PYTHON:-}" ] || exit 0
        if [ -z "$SOURCE" ] && [ ! -d bot/perfbisect ]; then
          echo "::error::Set the repository variable PERFBISECT_SOURCE to git+URL@COMMIT of perfbisect."
          exit 1
        fi
        python3 -m venv "$RUNNER_TEMP/perfbisect-venv"
        "$RUNNER_TEMP/perfbisect-venv/bin/python" -m pip install --quiet -- "${SOURCE:-.}"
    # With exec, cancelling the run reaches perfbisect and not just the shell.
    - id: step
      shell: bash
      env:
        STEP: ${{ inputs.step }}
      run: exec "${PERFBISECT_PYTHON:-$RUNNER_TEMP/perfbisect-venv/bin/python}" -P -m perfbisect github "$STEP"

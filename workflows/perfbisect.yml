# Copy to .github/workflows/perfbisect.yml in the repository that has the runners and config.toml.
name: perfbisect

on: # zizmor: ignore[dangerous-triggers] The gate checks the author, and no text of the comment is run.
  issue_comment:
    types: [created]
  workflow_dispatch: # From perfbisect-relay.yml, when the comments are in another repository.
    inputs:
      issue:
        description: The number of the issue
        required: true
      comment:
        description: The id of the comment
        required: true
      digest:
        description: The digest of the comment
        required: true

permissions: {}

jobs:
  gate:
    # Only saves starting a job for every comment. The step decides.
    if: github.event_name == 'workflow_dispatch' || contains(github.event.comment.body, '/perfbisect')
    runs-on: ubuntu-latest
    timeout-minutes: 20
    environment: ${{ github.event_name == 'workflow_dispatch' && 'perfbisect' || '' }}
    permissions:
      actions: write # cancel
      contents: read
      issues: write
      pull-requests: write
    outputs:
      plan: ${{ steps.gate.outputs.plan }}
      matrix: ${{ steps.gate.outputs.matrix }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: gate
        uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: gate
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}

  # This job builds and runs other people's code, so it gets no secret and may write nothing.
  bisect:
    name: bisect ${{ matrix.target }}
    needs: gate
    if: needs.gate.outputs.plan != ''
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.gate.outputs.matrix) }}
    runs-on: ${{ matrix.runs_on }}
    timeout-minutes: ${{ matrix.timeout_minutes }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: bisect
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}
          PERFBISECT_TARGET: ${{ matrix.target }}
          PERFBISECT_FALSE_BLAME: ${{ matrix.false_blame }}
          PERFBISECT_OUT: ${{ runner.temp }}/perfbisect-out
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: perfbisect-${{ matrix.target }}
          path: ${{ runner.temp }}/perfbisect-out
          overwrite: true

  # Posts each result as it comes, so that none waits for a slow or offline runner.
  watch:
    needs: gate
    if: needs.gate.outputs.plan != '' && fromJSON(needs.gate.outputs.matrix).include[1]
    runs-on: ubuntu-latest
    timeout-minutes: 360
    environment: ${{ github.event_name == 'workflow_dispatch' && 'perfbisect' || '' }}
    permissions:
      actions: read
      contents: read
      issues: write
      pull-requests: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: watch
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}

  report:
    needs: [gate, bisect, watch]
    if: always() && needs.gate.outputs.plan != ''
    runs-on: ubuntu-latest
    timeout-minutes: 40
    environment: ${{ github.event_name == 'workflow_dispatch' && 'perfbisect' || '' }}
    permissions:
      actions: read
      contents: read
      issues: write
      pull-requests: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: report
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}

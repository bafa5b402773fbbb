# `perfbisect init` writes this to .github/workflows/. It runs every night once the repository variable
# PERFBISECT_WATCH is true, and opens an issue here for each confirmed slowdown.
name: perfbisect watch

on:
  schedule:
    - cron: "17 2 * * *" # UTC
  workflow_dispatch:

permissions: {}

jobs:
  schedule:
    if: vars.PERFBISECT_WATCH == 'true' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      matrix: ${{ steps.schedule.outputs.matrix }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - id: schedule
        uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: schedule
          source: ${{ vars.PERFBISECT_SOURCE }}

  # This job builds and runs other people's code, so it gets no secret and may write nothing.
  watch:
    name: watch ${{ matrix.target }}
    needs: schedule
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.schedule.outputs.matrix) }}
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
          step: pass
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          PERFBISECT_TARGET: ${{ matrix.target }}
          PERFBISECT_OUT: ${{ runner.temp }}/perfbisect-out
      - if: always()
        uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: perfbisect-${{ matrix.target }}
          path: ${{ runner.temp }}/perfbisect-out
          overwrite: true

  announce:
    needs: [schedule, watch]
    if: ${{ !cancelled() && needs.schedule.result == 'success' }}
    concurrency: perfbisect-announce
    runs-on: ubuntu-latest
    timeout-minutes: 40
    permissions:
      actions: read
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: announce
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}

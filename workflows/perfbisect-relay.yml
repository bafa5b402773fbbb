# Copy to .github/workflows/perfbisect-relay.yml in a public repository whose runners are in a private one.
name: perfbisect relay

on: # zizmor: ignore[dangerous-triggers] The gate checks the author, and no text of the comment is run.
  issue_comment:
    types: [created]

permissions: {}

jobs:
  gate:
    # Only saves starting a job for every comment. The step decides.
    if: contains(github.event.comment.body, '/perfbisect')
    runs-on: ubuntu-latest
    timeout-minutes: 20
    environment: perfbisect
    permissions:
      contents: read
      issues: write
      pull-requests: write
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: relay
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_RUNNERS: ${{ vars.PERFBISECT_RUNNERS }}
          PERFBISECT_DISPATCH_TOKEN: ${{ secrets.PERFBISECT_DISPATCH_TOKEN }}

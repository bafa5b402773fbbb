# `perfbisect init` writes this to .github/workflows/ in the repository that has the runners and config.toml.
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
    if: >-
      github.event_name == 'workflow_dispatch' ||
      (contains(github.event.comment.body, '/perfbisect') && !startsWith(github.event.comment.body, '<!--'))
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
      replied: ${{ steps.gate.outputs.replied }}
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
    concurrency: perfbisect-${{ github.run_id }}-${{ strategy.job-index }}-${{ matrix.target }}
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

  # Tells of targets that get no runner.
  check:
    needs: gate
    if: needs.gate.outputs.plan != ''
    runs-on: ubuntu-latest
    timeout-minutes: 10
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
          step: update
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}

  # Posts a target's result when it ends. `needs` would wait for the whole matrix, so each of these jobs
  # queues behind its own bisect job in a concurrency group, where it holds no runner and costs nothing.
  post:
    name: post ${{ matrix.target }}
    needs: [gate, check] # After check, so that the bisect jobs are first in their groups.
    if: >-
      !cancelled() && needs.gate.outputs.plan != '' && fromJSON(needs.gate.outputs.matrix).include[1]
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.gate.outputs.matrix) }}
    concurrency: perfbisect-${{ github.run_id }}-${{ strategy.job-index }}-${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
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
          step: update
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}

  report:
    needs: [gate, bisect, check, post]
    if: always() && needs.gate.outputs.plan != ''
    runs-on: ubuntu-latest
    timeout-minutes: 40
    environment: ${{ github.event_name == 'workflow_dispatch' && 'perfbisect' || '' }}
    permissions:
      actions: read
      contents: read
      issues: write
      pull-requests: write
    outputs:
      replied: ${{ steps.report.outputs.replied }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: report
        uses: ./.github/actions/perfbisect # zizmor: ignore[self-repository]
        with:
          step: report
          source: ${{ vars.PERFBISECT_SOURCE }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PERFBISECT_ISSUES_TOKEN: ${{ secrets.PERFBISECT_ISSUES_TOKEN }}
          PERFBISECT_PLAN: ${{ needs.gate.outputs.plan }}

  # For failures that perfbisect cannot tell of, such as that of its own installation. It needs no checkout.
  # A relayed comment whose gate fails gets its reply from the relay.
  failed:
    needs: [gate, report]
    if: >-
      always() && needs.gate.outputs.replied != 'true' && needs.report.outputs.replied != 'true' &&
      (needs.gate.outputs.plan != '' && needs.report.result != 'success' ||
      github.event_name == 'issue_comment' && needs.gate.result != 'success' && needs.gate.result != 'skipped')
    runs-on: ubuntu-latest
    timeout-minutes: 5
    environment: ${{ github.event_name == 'workflow_dispatch' && 'perfbisect' || '' }}
    permissions:
      issues: write
      pull-requests: write
    steps:
      - env:
          TOKEN: ${{ github.event_name == 'workflow_dispatch' && secrets.PERFBISECT_ISSUES_TOKEN || github.token }}
          PLAN: ${{ needs.gate.outputs.plan }}
        shell: python3 -I {0}
        run: |
          import base64, json, os, urllib.request
          env = os.environ
          def ask(path, body=None):
              url = f"{env['GITHUB_API_URL']}/repos/{repository}/{path}"
              request = urllib.request.Request(url, body and json.dumps(body).encode())
              request.add_unredirected_header("Authorization", f"Bearer {env['TOKEN']}")
              return json.load(urllib.request.urlopen(request, timeout=60))
          if env.get("PLAN"):
              plan = json.loads(base64.b64decode(env["PLAN"]))
              repository, issue, asker = plan["repository"], plan["issue"], plan["asker"]
          else:
              event = json.load(open(env["GITHUB_EVENT_PATH"], "rb"))
              repository, issue = event["repository"]["full_name"], event["issue"]["number"]
              asker = event["comment"]["user"]["login"]
          if ask(f"collaborators/{asker}/permission")["permission"] in ("admin", "write"):
              log = f"{env['GITHUB_SERVER_URL']}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}"
              text = f"@{asker} **perfbisect's workflow failed** before it could answer. [Log]({log})"
              ask(f"issues/{issue}/comments", {"body": f"<!-- perfbisect workflow -->\n{text}"})

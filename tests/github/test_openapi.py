"""Every kind of request that perfbisect makes, against GitHub's own description of its API."""

import json
import os
import re

import jsonschema
import pytest

from perfbisect.github.posting import connect_issue
from tests.conftest import TOOLS

DESCRIPTION = TOOLS.parent / "share/github-openapi/api.github.com.json"


@pytest.fixture(scope="module")
def description():
    if not DESCRIPTION.exists():
        (pytest.fail if os.environ.get("PERFBISECT_TEST_ALL") else pytest.skip)(f"{DESCRIPTION} is missing")
    return json.loads(DESCRIPTION.read_bytes())


def validate(description, request):
    """Returns the id of the request's operation."""
    method = request.method.lower()
    candidates = []
    for template, methods in description["paths"].items():
        if method not in methods or template.count("/") != request.path.count("/"):
            continue
        if match := re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template), request.path):
            candidates.append((template.count("{"), match.groupdict(), methods[method]))
    _, in_path, operation = min(candidates, key=lambda candidate: candidate[0])

    def check(value, schema):
        jsonschema.Draft4Validator({**schema, "components": description["components"]}).validate(value)

    shared = description["components"]["parameters"]
    listed = [
        shared[p["$ref"].rpartition("/")[2]] if "$ref" in p else p for p in operation.get("parameters", [])
    ]
    parameters = {parameter["name"]: parameter for parameter in listed}
    given = in_path | request.query
    assert {name for name, p in parameters.items() if p.get("required")} <= given.keys() <= parameters.keys()
    for name, value in given.items():
        check(int(value) if value.isdecimal() else value, parameters[name]["schema"])
    if "requestBody" in operation:
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        check(request.body, {**schema, "additionalProperties": False})
    else:
        assert request.body is None
    return operation["operationId"]


def test_requests_match_the_description(description, bot, github, cli):
    bot.configure('repository = "org/project"\npull_requests = true')
    github.pull_heads[1] = bot.commits[4]
    for _ in range(101):
        github.add_comment("visitor", "+1")
    relay = {"PERFBISECT_RUNNERS": "org/runners", "PERFBISECT_DISPATCH_TOKEN": "personal-token"}
    bot.say(f"/perfbisect v1 {bot.commits[4]}", step="relay", **relay)
    outputs = bot.deliver(github.dispatches[0][2])
    bot.say("/perfbisect cancel", GITHUB_RUN_ID="501")
    bot.outputs = outputs
    bot.finish("wide")
    bot.step("report")
    connect_issue("org/project#1")
    assert cli("watch", "--base", "v1", "--target", "wide", "--issues", "org/project").status == 0
    bot.repo.git("remote", "add", "origin", f"{github.url}/org/project")
    bot.configure('branches = ["main"]')
    github.settings["/actions/variables"] = {"total_count": 0, "variables": []}
    assert cli("init").status == 0

    for request in github.sent("GET", "/contents/"):
        request.path = re.sub("/contents/.*", "/contents/PATH", request.path)  # one parameter, with slashes
    requests = [request for request in github.requests if not request.path.startswith("/storage/")]
    assert {validate(description, request) for request in requests} == {
        "actions/cancel-workflow-run",
        "actions/create-workflow-dispatch",
        "actions/download-artifact",
        "actions/download-job-logs-for-workflow-run",
        "actions/list-jobs-for-workflow-run",
        "actions/list-workflow-run-artifacts",
        "actions/list-repo-organization-variables",
        "actions/list-repo-variables",
        "actions/list-self-hosted-runners-for-repo",
        "issues/create",
        "issues/list-for-repo",
        "repos/get-branch",
        "repos/get-content",
        "issues/create-comment",
        "issues/get",
        "issues/get-comment",
        "issues/list-comments",
        "issues/update-comment",
        "pulls/get",
        "reactions/create-for-issue-comment",
        "repos/get",
        "repos/get-collaborator-permission-level",
        "users/get-authenticated",
    }
    reaction = github.sent("POST", "/reactions")[0]
    reaction.body = {"content": "no such reaction"}
    with pytest.raises(jsonschema.ValidationError):
        validate(description, reaction)

"""A secret that only its shape or its name gives away is hidden too, and ordinary code is not."""

import pytest

from perfbisect.system.home import home
from perfbisect.system.secrets import hide
from tests.support.messages import one_gives

BODY = "S3cr3tMadeUp" * 4
SECRET_LINES = [
    f"export HF_TOKEN=hf_{BODY}",
    f"curl -H 'Authorization: Bearer {BODY}' localhost",
    f"login(ghp_{BODY}) or sk-proj-{BODY} or glpat-{BODY} or xoxb-{BODY} or AIza{BODY}",
    f"eyJ{BODY}.eyJ{BODY}.{BODY}",
    "DB_PASSWORD=S3cr3t!.x ./serve",
    "WANDB_API_KEY='S3cr3t with spaces'",
    'const char * api_key = "S3cr3t";',
    'static const char kApiKey[] = "S3cr3t";',
    'std::string botToken("S3cr3tS3cr3t");',
    '#define SERVICE_TOKEN "S3cr3tS3cr3t"',
    'setenv("ADMIN_PASSWORD", "S3cr3t", 1);',
    'os.environ["AWS_SECRET_ACCESS_KEY"] = "S3cr3t/x+y"',
    'password: str = "S3cr3t"',
    "  password: S3cr3t",
    '{"client_secret": "S3cr3t", "user": "me"}',
    "ENV DEPLOY_TOKEN=S3cr3tS3cr3t",
    'requests.get(url, auth=("me", "S3cr3t"), timeout=3); smtp.login(user, "S3cr3t!")',
    "curl -u me:S3cr3tS3cr3t 'localhost/?token=S3cr3t0ther'",
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\nS3cr3t==\n-----END RSA PRIVATE KEY-----",
]
CODE = [
    "const llama_token token = llama_sampler_sample(smpl, ctx, -1);",
    'const char * key = "general.architecture";',
    '{ LLM_KV_TOKENIZER_BOS_ID, "tokenizer.ggml.bos_token_id" }, BOS_TOKEN = "<|begin|>"',
    "password = args.password",
    'authors = ("Some One", "Another"); login(user, password)',
    "key: release-windows-2022-x64",
    'label("Password: ", field, tooltip="Optional")',
    'if (strcmp(token, "FORMAT=32-bit") == 0)',
    "params.api_key = value; connect(password=password, api_key=the_key)",
    'if (password == "") { getenv("HF_TOKEN"); }',
    "export HF_TOKEN=$HF_TOKEN API_KEY=${{ secrets.API_KEY }}",
    "speed:cipher=aes,key=aes128ctr token=12345678",
    "def login(password: str, hf_token: str | None = None):",
    "Fix the API key check: passwords were compared twice",
]


@pytest.mark.parametrize("line", SECRET_LINES)
def test_a_line_of_a_diff_loses_its_secret(line):
    hidden = hide(f"@@ -1 +1 @@\n+{line}\n context")
    assert "S3cr3t" not in hidden and hidden.endswith("\n context") and hide(hidden) == hidden


@pytest.mark.parametrize("line", CODE)
def test_ordinary_code_stays_readable(line):
    assert hide(f"+{line}") == f"+{line}"


def written(tmp_path, *ran):
    """Builds and clones hold the user's own source, and are never shown."""
    folders = home() / "runs", tmp_path / "out"
    files = [*home().glob("journal*"), *(path for each in folders for path in each.rglob("*"))]
    printed = "".join(each.out + each.err for each in ran)
    return printed + "".join(path.read_text(errors="replace") for path in files if path.is_file())


def test_an_uncommitted_secret_is_in_no_report_and_no_patch(toy, cli, tmp_path):
    toy.add(100)
    comments = "".join(f"# {line}\n" for each in SECRET_LINES[:9] for line in each.split("\n"))
    (toy.repo.path / "bench.sh").write_text(f"{comments}echo speed: 50\n")
    ran = cli("check", "--explain", "--out", "out")
    everything = written(tmp_path, ran)
    assert ran.status == 1 and "export HF_TOKEN=***" in everything and "S3cr3t" not in everything
    assert one_gives(everything.splitlines(), ("No patch", "secret"))
    assert not list((tmp_path / "out").rglob("*.patch"))


def test_subjects_labels_outputs_and_build_logs_lose_theirs(toy, cli, tmp_path):
    toy.configure(workload='check = "sh out/bench.sh | grep made"')
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("'speed: ", r"'(?P<who>\S+) speed: "))
    rows = "echo made {0} API_KEY=S3cr3t{0}; for n in 1 2; do echo hf_{1}$n speed: {0}; done; exit"
    toy.add(100, launch=rows.format(100, BODY))
    toy.add(100, build=f"echo 'fetching with ghp_{BODY}'; exit 1", subject="Set DB_PASSWORD=S3cr3t")
    toy.add(100, launch=rows.format(100, BODY))
    toy.add(50, launch=rows.format(50, BODY), subject=f"Use hf_{BODY}")
    ran = cli(*toy.ends, "--explain", "--out", "out", "--json")
    assert ran.blamed == [toy.commits[-1:]] * 2  # two rows stay two
    assert ran.result["commits"][toy.commits[-1]]["subject"] == "Use ***"
    assert "S3cr3t" not in written(tmp_path, ran, cli("runs"), cli("report", "last"))

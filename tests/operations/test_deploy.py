"""The files in deploy/, against their own validators and the real command line."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

import fidfleet
import guides
import servers
from fidfleet.cli.main import app
from fidfleet.config.settings import SETTINGS
from fidfleet.nightly.watch import read_watches
from guides import ROOT
from making import pictures, write_files

DEPLOY = ROOT / "deploy"
PAGES = [
    path.relative_to(ROOT)
    for path in (ROOT / "README.md", DEPLOY / "README.md", *ROOT.glob("docs/*.md"))
]
SECRETS = ["REDIS_PASSWORD", "GRAFANA_PASSWORD", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]


def assert_parses(arguments):
    command, (name, *rest) = typer.main.get_command(app), arguments
    command = command.commands[name]
    if rest and rest[0] in getattr(command, "commands", ()):
        command, rest = command.commands[rest[0]], rest[1:]
    command.make_context(name, rest)


def test_a_mistyped_command_would_be_noticed():
    with pytest.raises(Exception, match="--devcie"):
        assert_parses(["worker", "--devcie", "cpu"])


def test_the_compose_file(program):
    def config(variables):
        command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config"]
        environment = {"PATH": os.environ["PATH"], "FIDFLEET_STORE": "s3://b"} | dict.fromkeys(
            variables, "x"
        )
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    done = config(SECRETS)
    assert done.returncode == 0, done.stderr
    services = yaml.safe_load(done.stdout)["services"].values()
    ours = [service for service in services if service["image"] == "fidfleet"]
    assert [each["pull_policy"] for each in ours] == ["never"] * 3
    assert sum("build" in service for service in ours) == 1
    for service in ours:
        assert_parses(service["command"])
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    mounts = [mount for service in services for mount in service.get("volumes", ())]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    assert all(
        config(set(SECRETS) - {secret}).returncode for secret in SECRETS
    )  # none has a default


def test_the_stated_needs_of_the_image_are_those_of_the_pinned_torch():
    """When the pin moves, look up the new wheel's CUDA version, driver and oldest GPU."""
    (pinned,) = re.findall(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert f"pins torch {pinned}," in (DEPLOY / "README.md").read_text()


def test_the_kubernetes_manifests():
    items = [
        item
        for path in DEPLOY.glob("kubernetes/*.yaml")
        for item in yaml.safe_load_all(path.read_text())
    ]
    deployments = {item["metadata"]["name"]: item for item in items if item["kind"] == "Deployment"}
    assert len(deployments) == 4
    for item in items:
        if item["kind"] == "ScaledObject":  # KEDA's schema is not among those of Kubernetes
            assert item["spec"]["scaleTargetRef"]["name"] in deployments
        else:
            kubernetes_validate.validate(
                item, kubernetes_validate.utils.latest_version(), strict=True
            )
        if item["kind"] == "ConfigMap":
            write_files(Path(), item["data"])
            assert read_watches()[0].spec.samples.sampling.n == 50_000
    for item in deployments.values():
        assert_parses(item["spec"]["template"]["spec"]["containers"][0]["args"])


def test_each_alert_fires_stays_quiet_and_has_a_runbook_entry(program):
    done = subprocess.run(
        [program("promtool"), "test", "rules", DEPLOY / "monitoring/alerts.test.yml"],
        capture_output=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (group,) = yaml.safe_load((DEPLOY / "monitoring/alerts.yml").read_text())["groups"]
    tests = yaml.safe_load((DEPLOY / "monitoring/alerts.test.yml").read_text())["tests"]
    cases = {
        (case["alertname"], bool(case["exp_alerts"]))
        for test in tests
        for case in test["alert_rule_test"]
    }
    assert cases == {(rule["alert"], firing) for rule in group["rules"] for firing in (False, True)}
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook_url"].split("#")
        assert f"## {anchor}\n" in (ROOT / page).read_text().lower()


def test_the_slurm_script_scores_and_leaves_nothing_running(real, tmp_path):
    (port,) = servers.free_ports(1)
    srun = '#!/bin/sh\necho "$SRUN_CPUS_PER_TASK" >cpus\nexec "$@"\n'
    (write_files(tmp_path / "bin", {"srun": srun}) / "srun").chmod(0o755)
    folders = [
        tmp_path / "bin",
        Path(sys.executable).parent,
        Path(servers.program("redis-server")).parent,
    ]
    environment = os.environ | {
        "PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]]),
        "SLURM_CPUS_PER_TASK": "32",
        "FIDFLEET_REDIS_HOST": "127.0.0.1",
        "FIDFLEET_REDIS_PORT": str(port),
        "FIDFLEET_WORKER_OPTIONS": "--allow-generator scripted",
    }
    arguments = f"--generator scripted:load -n 20 --reference {real} --json".split()
    # This returns only once every process that holds its output has ended.
    done = subprocess.run(
        [DEPLOY / "slurm.sh", *arguments], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, '"Finished' in done.stderr) == (0, True), done.stderr
    assert Path("cpus").read_text() == "32\n"
    expected = fidfleet.score(
        generator="scripted:load", n=20, reference=pictures(30, seed=1), store="other"
    )
    assert json.loads(done.stdout)["metrics"]["fid"]["value"] == pytest.approx(expected.fid)


def test_every_setting_that_is_named_exists():
    files = [
        *(ROOT / page for page in PAGES),
        *(path for path in DEPLOY.rglob("*.*") if path.suffix != ".pyc"),
    ]
    named = {
        name.lower()
        for path in files
        for name in re.findall(r"FIDFLEET_([A-Z]\w+)", path.read_text())
    }
    own = {"redis_host", "redis_port", "worker_options", "test_data", "test_2015_weights"}
    assert named - own <= SETTINGS


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_the_manuals_commands_parse_and_its_links_lead_somewhere(page):
    for arguments in guides.commands(page):
        assert_parses(arguments)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [link for link in links if not (ROOT / page).parent.joinpath(link).exists()] == []

"""The alert rules and the dashboard, against a real Prometheus that scrapes a server under load."""

import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

from tests.deploy.pool import DEPLOY, free_ports, running
from tests.serving import Server, wait_until
from tests.tokenizer_files import program
from tokend_client import ModelNotFound

RULES = DEPLOY / "prometheus/alerts.yml"
RULE_TESTS = Path(__file__).parent / "alerts_test.yml"
[GROUP] = yaml.safe_load(RULES.read_text())["groups"]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
APP = "app.kubernetes.io/name"


def send_traffic(client):
    text = "Every panel needs some traffic of its own. " * 30
    ids = client.encode(text).ids
    client.encode(text * 20)
    client.encode_chat([{"role": role, "content": text} for role in ("user", "assistant", "user")])
    client.decode(ids)
    with client.decode_stream() as stream:
        stream.step(ids)
    with pytest.raises(ModelNotFound):
        client.encode(text, model="absent")


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Gives the samples of a query that are numbers. The config is the shipped one, with a fixed target."""
    folder, [port] = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    program("prometheus")

    def query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url, timeout=10) as reply:
                return [
                    sample for sample in json.load(reply)["data"]["result"] if sample["value"][1] != "NaN"
                ]
        except urllib.error.HTTPError as error:
            assert error.code == 503, error.read()  # Still starting.
            return []

    with Server() as server, server.client() as client:
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config |= {"global": {"scrape_interval": "200ms"}, "rule_files": [str(RULES)]}
        [job] = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [server.http]}]
        (folder / "config.yml").write_text(yaml.safe_dump(config))
        with running(
            "prometheus",
            f"--config.file={folder}/config.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address=127.0.0.1:{port}",
            "--log.level=error",
            # Otherwise the first scrape comes after 5 s.
            "--scrape.discovery-reload-interval=100ms",
            port=port,
        ):
            wait_until(lambda: send_traffic(client) or query("count_over_time(tokend_workers[1m]) > 3"))
            yield query


def test_every_dashboard_query_has_data(query):
    expressions = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series = re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1]
            expressions.append(series)
    values = {"$__rate_interval": "1m", "$job": "tokend", "$instance": ".*"}
    filled = [re.sub(r"\$\w+", lambda name: values[name[0]], expression) for expression in expressions]
    assert len(filled) > len(DASHBOARD["panels"])
    assert [expression for expression in filled if not query(expression)] == []


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_an_alert_measures_something(query, rule):
    measure, _threshold = re.fullmatch(r"(?s)(.*) [<>] ([\d.]+)\s*", rule["expr"]).groups()
    assert query(measure)
    if rule["labels"]["severity"] == "critical":
        assert not query(rule["expr"])


def test_promtool_accepts_the_config_and_each_alert_fires_when_it_should():
    for arguments in (
        ["check", "config", DEPLOY / "prometheus/prometheus.yml"],
        ["test", "rules", RULE_TESTS],
    ):
        done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert {rule["alert"] for rule in GROUP["rules"]} == set(re.findall(r"Tokend\w+", RULE_TESTS.read_text()))


def test_the_kubernetes_job_keeps_one_port_of_each_pod(tmp_path):
    """Fixed targets stand in for discovery, with the labels that it gives each port of each container."""
    [job] = yaml.safe_load((DEPLOY / "prometheus/kubernetes.yml").read_text())["scrape_configs"]
    del job["kubernetes_sd_configs"]
    job["static_configs"] = []
    for name in ("pool", "sidecar"):
        pod = next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))["spec"]["template"]
        for port in pod["spec"].get("initContainers", pod["spec"]["containers"])[0]["ports"]:
            labels = {
                "__meta_kubernetes_namespace": "llm",
                "__meta_kubernetes_pod_name": name,
                "__meta_kubernetes_pod_label_app_kubernetes_io_name": pod["metadata"]["labels"][APP],
                "__meta_kubernetes_pod_container_port_name": port["name"],
            }
            job["static_configs"].append(
                {"targets": [f"127.0.0.1:{port['containerPort']}"], "labels": labels}
            )
    (config := tmp_path / "config.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))

    command = [program("promtool"), "check", "service-discovery", "--timeout=1s", config, job["job_name"]]
    targets = [target["labels"] for target in json.loads(subprocess.check_output(command))]
    assert {(kept["job"], kept["namespace"], kept["pod"], kept["instance"]) for kept in targets if kept} == {
        ("tokend/llm/tokend", "llm", "pool", "127.0.0.1:8081"),
        ("tokend/llm/frontend", "llm", "sidecar", "127.0.0.1:8081"),
    }

"""The Kubernetes and compose files: valid, and in agreement with the server's real flags."""

import json
import os
import signal
import stat
import subprocess
import sysconfig
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.deploy.pool import DEPLOY
from tests.serving import Server, tokend, wait_until
from tests.tokenizer_files import program, reference
from tokend.cli.serve import serve
from tokend_vllm import MODE


def resources(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))


def pod_of(name):
    """The pod's spec, and its tokend container."""
    pod = resources(name)[0]["spec"]["template"]["spec"]
    return pod, pod.get("initContainers", pod["containers"])[0]


def flags_of(arguments):
    assert arguments[0] == "serve"
    return serve.make_context("serve", arguments[1:]).params


def port_of(address):
    return int(address.rpartition(":")[2])


# 1.29 is the first to have native sidecars on by default.
@pytest.mark.parametrize("version", ["1.29", kubernetes_validate.latest_version()])
@pytest.mark.parametrize("name", ["pool.yaml", "sidecar.yaml"])
def test_manifests_fit_the_kubernetes_schemas(name, version):
    for resource in resources(name):
        kubernetes_validate.validate(resource, version, strict=True)

    misspelled = resources(name)[0]
    misspelled["spec"]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelled, version, strict=True)


@pytest.mark.parametrize(
    ("name", "probes"),
    [("pool.yaml", {"startupProbe", "readinessProbe", "livenessProbe"}), ("sidecar.yaml", set())],
)
def test_probes_and_grace_periods_fit_the_flags(name, probes):
    pod, container = pod_of(name)
    flags = flags_of(container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert {key for key in container if key.endswith("Probe")} == probes
    for probe in probes:
        assert ports[container[probe]["httpGet"]["port"]] == port_of(flags["monitor"])
    assert pod.get("terminationGracePeriodSeconds", 30) > flags["drain_delay"] + flags["drain_timeout"] + 2


def test_the_pools_parts_refer_to_each_other():
    deployment, grpc, http, budget, autoscaler = resources("pool.yaml")
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert grpc["spec"]["selector"] == http["spec"]["selector"] == labels
    assert budget["spec"]["selector"]["matchLabels"] == labels
    assert autoscaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]

    _, container = pod_of("pool.yaml")
    flags = flags_of(container["args"])
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for service, address in ((grpc, flags["listen"][0]), (http, flags["http"])):
        [port] = service["spec"]["ports"]
        assert port["port"] == ports[port["targetPort"]] == port_of(address)


def test_the_sidecar_serves_the_frontends_address_and_restarts_in_place(tmp_path_factory):
    pod, container = pod_of("sidecar.yaml")
    [frontend] = pod["containers"]
    [shared] = frontend["volumeMounts"]
    assert shared in container["volumeMounts"]
    assert frontend["args"][:2] == [container["args"][1], f"--tokenizer-mode={MODE}"]
    volume = tmp_path_factory.mktemp("run")

    def here(text):
        return text.replace(shared["mountPath"], str(volume)).replace("0.0.0.0:8081", "127.0.0.1:0")

    flags = [here(flag) for flag in container["args"] if flag.startswith("--")]
    path = {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    with Server(*flags, workers=2, command=container["command"], env=path) as server:
        assert all(path.stat().st_mode & stat.S_IWGRP for path in volume.iterdir() if path.is_socket())
        done = tokend("count", "Hello", env={each["name"]: here(each["value"]) for each in frontend["env"]})
        assert int(done.stdout) == len(reference("demo").encode("Hello").ids)
        [metric] = resources("pool.yaml")[-1]["spec"]["metrics"]
        assert f"# TYPE {metric['pods']['metric']['name']} gauge" in server.get("/metrics")[1]

        # The container's own process outlives tokend, and passes on the signal to stop.
        [supervisor] = server.worker_pids()
        os.kill(supervisor, signal.SIGKILL)
        wait_until(lambda: len(server.logged("ready")) == 2, 120)
        with server.client() as client:
            assert client.count("Hello") == int(done.stdout)
        [supervisor] = server.worker_pids()
        assert server.stop() == 0
        assert not Path(f"/proc/{supervisor}").exists()


def test_the_compose_file_is_valid_and_its_files_exist():
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format=json"]
    services = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["services"]
    assert flags_of(services["tokend"]["command"])["drain_delay"] > 0
    assert Path(services["tokend"]["build"]["context"], "Dockerfile").exists()
    for service in services.values():
        assert all(Path(volume["source"]).exists() for volume in service.get("volumes", ()))
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))

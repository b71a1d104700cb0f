"""Each file passes its own tool or schema and keeps the safe defaults, and a copy that does not is refused."""

import os
import re
import shutil
import tomllib
from importlib.metadata import version
from unittest import mock

import botocore.session
import kubernetes_validate
import pytest
import yaml
from botocore.validate import validate_parameters
from ray._common.usage.usage_lib import _usage_stats_report_url
from ray.autoscaler._private.aws.config import _configure_from_network_interfaces
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.infra.deployment import INFRA, ROOT, SECRETS, compose, image_variables, instructions, kubernetes, output_of

KUBERNETES = "1.34"


def check_image(infra):
    output_of("hadolint", infra / "Dockerfile")
    assert instructions(infra, "USER")[-1:] == ["1000"], "the user"
    quiet = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0", "MLFLOW_DISABLE_TELEMETRY": "true"}
    assert quiet.items() <= image_variables(infra).items(), "token and telemetry"
    with mock.patch.dict(os.environ, image_variables(infra)):
        assert "://" not in _usage_stats_report_url(), "a report that statistics are off"
    commands = [command for line in instructions(infra, "RUN") for command in line.split("&&")]
    assert all("--constraint constraints.txt" in command for command in commands if "pip " in command), "pins"
    (apt_install,) = [command for command in commands if "apt-get install" in command]
    assert {"gcc", "g++"} <= set(apt_install.split()), "compilers"
    assert image_variables(infra).get("LD_LIBRARY_PATH") == "/usr/local/nvidia/lib64", "driver libraries"
    assert instructions(infra, "WORKDIR")[-1] == image_variables(infra)["HOME"], "metadata"
    assert commands[-1] == 'echo "{}" > ray_bootstrap_config.yaml', "metadata"


def check_compose(infra):
    services = compose(infra)
    for service in services.values():
        assert all(port.get("host_ip") == "127.0.0.1" for port in service.get("ports", ())), "loopback"
        assert "network_mode" not in service, "loopback"
        for name, value in service["environment"].items():
            assert value in SECRETS.values() or not re.search("PASSWORD|TOKEN|KEY", name), "a fixed secret"
            assert name not in image_variables(infra), "the image's settings"
        assert not any(secret in str(service["command"]) for secret in SECRETS.values()), "a secret in a command"
    for node in (services["head"], services["worker"]):
        store = re.search(r"--object-store-memory=(\d+)", " ".join(node["command"]))
        assert int(node.get("shm_size", 0)) >= 2 * int(store[1]), "shared memory"

    # One use that insists would hide another's default from Compose, so each is read too.
    for name, rule in re.findall(r"\$\{(\w+)(.?.?)", (infra / "compose.yaml").read_text()):
        assert rule == ":?" or name not in SECRETS, "a default secret"


def check_gpu_overlay(infra):
    worker = compose(infra, "compose.gpu.yaml")["worker"]
    assert (worker["gpus"], worker["scale"]) == ([{"count": -1}], 1), "one worker with every GPU"


def check_kubernetes(infra):
    objects = kubernetes(infra)
    assert objects.keys() == {"RayCluster", "NetworkPolicy"}
    cluster, policy = objects["RayCluster"], objects["NetworkPolicy"]

    kubernetes_validate.validate(policy, KUBERNETES, strict=True)
    own_pods = {"podSelector": {"matchLabels": {"ray.io/cluster": cluster["metadata"]["name"]}}}
    assert policy["spec"] == {**own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}, "own pods"

    # KubeRay's schema is in no package. Ray's autoscaler reads the groups, and their templates are plain pods.
    _derive_autoscaling_config_from_ray_cr(cluster)
    spec, head = cluster["spec"], cluster["spec"]["headGroupSpec"]
    assert spec["rayVersion"] == version("ray"), "Ray's version"
    assert spec["authOptions"] == {"mode": "token"}, "token"
    assert head["serviceType"] == "ClusterIP", "published"
    assert head.keys() == {"serviceType", "rayStartParams", "template"}, "published"
    assert "tolerations" not in head["template"]["spec"], "a preemptible head"
    for group in (head, *spec["workerGroupSpecs"]):
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **group["template"]}, KUBERNETES, strict=True)
        pod = group["template"]["spec"]
        (container,), (volume,) = pod["containers"], pod["volumes"]
        assert container["image"] == "YOUR_IMAGE", "the user's image"
        assert pod["securityContext"]["runAsNonRoot"], "the user"
        assert not pod.get("hostNetwork"), "published"
        assert "ports" not in container, "published"
        assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}], "shared memory"
        shared_bytes = int(volume["emptyDir"]["sizeLimit"].removesuffix("Gi")) << 30
        assert shared_bytes >= 2 * int(group["rayStartParams"]["object-store-memory"]), "shared memory"


def check_vms(infra):
    config = prepare_config(yaml.safe_load((infra / "vm/aws.yaml").read_text()))
    validate_config(config)
    _configure_from_network_interfaces(config)
    assert config["auth_mode"] == "token", "token"
    assert config["provider"]["use_internal_ips"], "published"
    assert any(option.startswith("--shm-size=") for option in config["docker"]["run_options"]), "shared memory"
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1], "loopback"
    assert "--disable-usage-stats" in config["head_start_ray_commands"][-1], "usage statistics"

    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for name, node in config["available_node_types"].items():
        machine = node["node_config"]
        validate_parameters({"MinCount": 1, "MaxCount": 1, **machine}, request)
        assert [card["AssociatePublicIpAddress"] for card in machine["NetworkInterfaces"]] == [False], "published"
        is_spot = machine.get("InstanceMarketOptions") == {"MarketType": "spot"}
        assert is_spot == (name != config["head_node_type"]), "only workers are preemptible"


CHECKS = {
    "Dockerfile": check_image,
    "compose.yaml": check_compose,
    "compose.gpu.yaml": check_gpu_overlay,
    "kuberay/cluster.yaml": check_kubernetes,
    "kuberay/network-policy.yaml": check_kubernetes,
    "kuberay/kustomization.yaml": check_kubernetes,
    "vm/aws.yaml": check_vms,
}
# The file, a text in it, what replaces that, and the complaint.
BREAKAGES = [
    ("Dockerfile", "COPY . .", "CPY . .", "unexpected"),
    ("Dockerfile", "python:3.14-slim-bookworm", "python:latest", "DL3007"),
    ("Dockerfile", "USER 1000\n", "", "the user"),
    ("Dockerfile", "RAY_AUTH_MODE=token", "RAY_AUTH_MODE=disabled", "token and telemetry"),
    ("Dockerfile", "TELEMETRY=true", "TELEMETRY=false", "token and telemetry"),
    ("Dockerfile", "REPORT_URL", "URL", "a report"),
    ("Dockerfile", "--constraint constraints.txt .", ".", "pins"),
    ("Dockerfile", "> ray_bootstrap_config.yaml", "> ray.yaml", "metadata"),
    ("Dockerfile", " g++ gcc ", " ", "compilers"),
    ("Dockerfile", "LD_LIBRARY_PATH=", "LIBRARY_PATH=", "driver libraries"),
    ("compose.yaml", "shm_size:", "shm:", "additional properties 'shm'"),
    ("compose.yaml", "shm_size: 4gb", "shm_size: 64mb", "shared memory"),
    ("compose.yaml", "127.0.0.1:8265:8265", "8265:8265", "loopback"),
    ("compose.yaml", "${POSTGRES_PASSWORD:?see docs/deployment.md}", "mlflow", "a fixed secret"),
    ("compose.yaml", "${POSTGRES_PASSWORD:?", "${POSTGRES_PASSWORD:-", "a default secret"),
    ("compose.yaml", "mlflow@postgres", "mlflow:${POSTGRES_PASSWORD:?}@postgres", "a secret in a command"),
    ("compose.yaml", "GLOO_SOCKET_IFNAME: eth0", "RAY_AUTH_MODE: disabled", "the image's settings"),
    ("compose.gpu.yaml", "gpus: all", "gpu: all", "additional properties 'gpu'"),
    ("compose.gpu.yaml", "scale: 1", "scale: 2", "one worker"),
    ("kuberay/kustomization.yaml", "resources:", "resource:", "unknown field"),
    ("kuberay/kustomization.yaml", "{name: clozeline", "{name: another", "the user's image"),
    ("kuberay/network-policy.yaml", "policyTypes", "policyType", "'policyType' was unexpected"),
    ("kuberay/network-policy.yaml", "- podSelector", "- namespaceSelector", "own pods"),
    ("kuberay/cluster.yaml", "tolerations:", "toleration:", "'toleration' was unexpected"),
    ("kuberay/cluster.yaml", "maxReplicas", "mostReplicas", "maxReplicas"),
    ("kuberay/cluster.yaml", 'rayVersion: "2.', 'rayVersion: "1.', "Ray's version"),
    ("kuberay/cluster.yaml", "mode: token", "mode: disabled", "token"),
    ("kuberay/cluster.yaml", "ClusterIP", "LoadBalancer", "published"),
    ("kuberay/cluster.yaml", "runAsNonRoot: true", "runAsNonRoot: false", "the user"),
    ("kuberay/cluster.yaml", "16Gi", "1Gi", "shared memory"),
    ("vm/aws.yaml", "idle_timeout_minutes", "idle_minutes", "'idle_minutes' was unexpected"),
    ("vm/aws.yaml", "VolumeSize", "Size", "Unknown parameter"),
    ("vm/aws.yaml", "          Groups: [YOUR_SECURITY_GROUP]\n", "", "security group"),
    ("vm/aws.yaml", "auth_mode: token", "auth_mode: disabled", "token"),
    ("vm/aws.yaml", "IpAddress: false", "IpAddress: true", "published"),
    ("vm/aws.yaml", "host=127.0.0.1", "host=0.0.0.0", "loopback"),
    ("vm/aws.yaml", " --disable-usage-stats", "", "usage statistics"),
    ("vm/aws.yaml", " --shm-size=16g,", "", "shared memory"),
    ("vm/aws.yaml", "      InstanceMarketOptions: {MarketType: spot}\n", "", "preemptible"),
]


@pytest.mark.parametrize("check", dict.fromkeys(CHECKS.values()))
def test_the_files_are_valid_and_safe(check):
    check(INFRA)


def test_no_file_is_unchecked():
    assert {str(path.relative_to(INFRA)) for path in INFRA.rglob("[!.]*") if path.is_file()} == CHECKS.keys()


@pytest.mark.parametrize(("name", "old", "new", "complaint"), BREAKAGES)
def test_a_broken_copy_is_refused(tmp_path, name, old, new, complaint):
    infra = shutil.copytree(INFRA, tmp_path / "infra", ignore=shutil.ignore_patterns(".env"))
    text = (infra / name).read_text()
    assert old in text
    (infra / name).write_text(text.replace(old, new, 1))
    with pytest.raises(Exception, match=complaint):
        CHECKS[name](infra)


@pytest.mark.parametrize("name", SECRETS)
def test_compose_refuses_to_start_without_a_secret(name):
    with pytest.raises(AssertionError, match=f"required variable {name} is missing"):
        compose(INFRA, variables={other: value for other, value in SECRETS.items() if other != name})


def test_the_build_context_is_what_the_package_needs_and_no_more():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {*wheel["packages"], *wheel["force-include"], project["project"]["readme"]}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    let_in = {rule[1:] for rule in rules if rule.startswith("!")}
    assert let_in == needed | {"LICENSE", "constraints.txt", "pyproject.toml"}

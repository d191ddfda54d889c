"""The Helm chart, on a real kube-apiserver with its controllers."""

import base64
import tomllib

import pytest
from cluster import CHART, Release
from harness import CHECKOUT, eventually


def test_the_chart_names_this_versions_image(release):
    version = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]["package"][
        "version"
    ]
    release.install()
    [container] = release.pod()["spec"]["containers"]
    assert container["image"] == f"registry.example.com/spacelet:{version}"
    assert f"\nversion: {version}\n" in (CHART / "Chart.yaml").read_text()


def test_the_service_and_the_ingress_lead_to_the_pod(release):
    release.install(ingress={"domain": "example.com", "tlsSecret": "certificate"})
    ingress = release.get("ingress/spacelet")["spec"]
    hosts = ["example.com", "*.example.com"]
    assert ingress["tls"] == [{"hosts": hosts, "secretName": "certificate"}]
    assert [rule["host"] for rule in ingress["rules"]] == hosts
    pod = release.pod()
    for rule in ingress["rules"]:
        backend = rule["http"]["paths"][0]["backend"]["service"]
        service = release.get(f"service/{backend['name']}")["spec"]
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        [port] = service["ports"]
        assert port["name"] == backend["port"]["name"]
        assert port["targetPort"] == pod["spec"]["containers"][0]["ports"][0]["name"]


def test_with_the_nodes_profiles_the_pod_meets_the_restricted_standard(cluster):
    release = Release(cluster, "restricted")
    release.install(seccompProfile="spacelet.json", appArmorProfile="spacelet", kvm={"group": 993})
    assert release.pod()["spec"]["securityContext"]["supplementalGroups"] == [993]


def test_a_new_config_replaces_a_pod_that_never_got_ready(release):
    release.install()
    old = release.pod()["metadata"]["uid"]
    config = '\ufefftls = { certificate = "c.pem", key = "k.pem" }\r\n# {{ é }}: "\r\n'
    release.install(config=config)
    eventually(lambda: release.pod()["metadata"]["uid"] != old)
    stored = release.get("secret/spacelet-config")["data"]["spacelet.toml"]
    assert base64.b64decode(stored).decode() == config
    assert release.pod()["spec"]["containers"][0]["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"


def test_a_cluster_has_several_servers_that_stop_one_at_a_time(release):
    release.install(cluster={"enabled": True, "replicas": 3})
    pod = eventually(lambda: release.get("pod/spacelet-2"))
    variables = {item["name"]: item for item in pod["spec"]["containers"][0]["env"]}
    for name in ["SPACELET_DATABASE", "SPACELET_BLOBS"]:
        assert variables[name]["valueFrom"]["secretKeyRef"] == {"name": "spacelet", "key": name}
    assert variables["SPACELET_CLUSTER_LISTEN"]["value"] == "$(POD_IP):7821"
    budget = release.get("poddisruptionbudget/spacelet")["spec"]
    assert budget["maxUnavailable"] == 1
    assert budget["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert release.get("horizontalpodautoscaler/spacelet") is None


def test_an_autoscaler_follows_the_servers_utilization(release):
    release.install(cluster={"enabled": True, "maxReplicas": 9})
    scaling = release.get("horizontalpodautoscaler/spacelet")["spec"]
    assert (scaling["minReplicas"], scaling["maxReplicas"]) == (2, 9)
    assert scaling["metrics"][0]["pods"] == {
        "metric": {"name": "spacelet_utilization"},
        "target": {"type": "AverageValue", "averageValue": "700m"},
    }
    eventually(lambda: release.get("pod/spacelet-1"))


def test_uninstalling_keeps_the_data(release):
    release.install()
    release.pod()
    release.uninstall()
    eventually(lambda: release.get("pod/spacelet-0") is None)
    claim = release.get("persistentvolumeclaim/state-spacelet-0")
    assert not claim["metadata"].keys() & {"deletionTimestamp", "ownerReferences"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {}}, "set image.repository"),
        ({"replicas": 2}, "replicas"),
        ({"config": "[limits"}, "config is not valid TOML"),
        ({"files": {"spacelet.toml": ""}}, "spacelet.toml"),
        ({"ingress": {"domain": "example.com"}}, "ingress.tlsSecret"),
    ],
)
def test_bad_values_install_nothing(release, values, cause):
    assert cause in release.try_install(**values).stderr
    assert release.get("statefulset/spacelet") is None

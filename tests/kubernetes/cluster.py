"""Kubernetes' control plane on loopback. It has no node, so its pods stay pending."""

import contextlib
import json
import os
import subprocess
import uuid

from harness import CHECKOUT, TIMEOUT, eventually, free_port, make_certificate

CHART = CHECKOUT / "packaging/helm/spacelet"
TOKEN = "for-this-test"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": "kubeconfig"}

    def attempt(self, *command, input=None):
        options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
        return subprocess.run(command, cwd=self.folder, env=self.env, input=input, **options)

    def run(self, *command, input=None):
        ended = self.attempt(*command, input=input)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    @contextlib.contextmanager
    def daemon(self, command):
        words = command.split()
        with (
            open(self.folder / f"{words[0]}.log", "w") as log,
            subprocess.Popen(words, cwd=self.folder, env=self.env, stderr=log) as process,
        ):
            try:
                yield
            finally:
                process.kill()

    @contextlib.contextmanager
    def running(self):
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        make_certificate(self.folder)
        (self.folder / "tokens").write_text(f"{TOKEN},admin,admin,system:masters\n")
        for setting in [
            f"set-cluster test --server https://127.0.0.1:{port}",
            "set-cluster test --certificate-authority certificate.pem",
            f"set-credentials admin --token {TOKEN}",
            "set-context test --cluster test --user admin",
            "use-context test",
        ]:
            self.run("kubectl", "config", *setting.split())
        etcd = f"""etcd --listen-client-urls {store} --advertise-client-urls {store}
            --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}
            --initial-cluster default={peer}"""
        apiserver = f"""kube-apiserver --etcd-servers {store} --token-auth-file tokens
            --bind-address 127.0.0.1 --secure-port {port} --advertise-address 127.0.0.1
            --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
            --tls-cert-file certificate.pem --tls-private-key-file key.pem
            --service-account-issuer https://cluster.test
            --service-account-key-file certificate.pem --service-account-signing-key-file key.pem"""
        controllers = """kube-controller-manager --kubeconfig kubeconfig --secure-port 0
            --leader-elect=false --controllers
            statefulset,serviceaccount,garbagecollector,horizontalpodautoscaling"""
        with self.daemon(etcd), self.daemon(apiserver):
            eventually(lambda: self.attempt("kubectl", "get", "--raw", "/readyz").returncode == 0)
            with self.daemon(controllers):
                yield self


class Release:
    """The chart, in a new namespace that enforces this level of Pod Security."""

    def __init__(self, cluster, level="privileged"):
        self.cluster = cluster
        self.namespace = uuid.uuid4().hex
        cluster.run("kubectl", "create", "namespace", self.namespace)
        label = f"pod-security.kubernetes.io/enforce={level}"
        cluster.run("kubectl", "label", "namespace", self.namespace, label)

    def try_install(self, **values):
        values = {"image": {"repository": "registry.example.com/spacelet"}} | values
        command = ["helm", "upgrade", "--install", "-n", self.namespace, "spacelet", CHART]
        return self.cluster.attempt(*command, "--values", "-", input=json.dumps(values))

    def install(self, **values):
        ended = self.try_install(**values)
        assert ended.returncode == 0, ended.stderr

    def uninstall(self):
        self.cluster.run("helm", "uninstall", "-n", self.namespace, "spacelet")

    def get(self, name):
        """The object KIND/NAME, or None."""
        command = ["kubectl", "get", "-n", self.namespace, name, "--ignore-not-found", "-o", "json"]
        return json.loads(self.cluster.run(*command) or "null")

    def pod(self):
        return eventually(lambda: self.get("pod/spacelet-0"))

"""A real kube-apiserver with KubeRay's definitions, and what the kubelet and the operator would do with a manifest."""

import base64
import contextlib
import copy
import json
import secrets
import shutil
import subprocess
from pathlib import Path

from tests.support.runs import ROOT
from tests.support.servers import free_port, require, running, wait_for

_ENFORCED = "pod-security.kubernetes.io/enforce=restricted"


@contextlib.contextmanager
def api_server(folder):
    """Yields a function that runs kubectl against it. Its namespace `restricted` enforces that Pod Security level."""
    definitions = sorted((ROOT.parent / "shared" / "kuberay").glob("ray.io_*.yaml"))
    require(definitions, "KubeRay's definitions")
    require(all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl", "openssl"))), "Kubernetes")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    token = secrets.token_hex(16)
    key = folder / "key.pem"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    etcd = ["etcd", "--data-dir", folder / "etcd", "--listen-client-urls", store, "--advertise-client-urls", store]
    server = ["kube-apiserver", "--etcd-servers", store, "--cert-dir", folder, "--secure-port", port]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file", folder / "tokens", "--disable-admission-plugins=ServiceAccount"]
    server += ["--service-account-key-file", key, "--service-account-signing-key-file", key]
    server += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]

    def kubectl(*arguments, text=None):
        access = [f"--server=https://127.0.0.1:{port}", f"--token={token}", "--insecure-skip-tls-verify"]
        private = ["--kubeconfig=/dev/null", f"--cache-dir={folder}/cache"]
        return subprocess.run(["kubectl", *access, *private, *arguments], input=text, capture_output=True, text=True)

    with running([*etcd, "--listen-peer-urls", peer], folder / "etcd.log"), running(server, folder / "server.log"):
        wait_for(lambda: kubectl("get", "namespace", "default").returncode == 0, "kube-apiserver")
        installed = kubectl("apply", "--server-side", *(f"--filename={path}" for path in definitions))
        assert installed.returncode == 0, installed.stderr
        wait_for(lambda: kubectl("get", "rayjobs,rayclusters").returncode == 0, "the definitions")
        for verb in (["create", "namespace", "restricted"], ["label", "namespace", "restricted", _ENFORCED]):
            assert kubectl(*verb).returncode == 0
        yield kubectl


def accepted(kubectl, text):
    """The objects as the API server understands them."""
    result = kubectl("apply", "--server-side", "--dry-run=server", "--validate=strict", "-ojson", "-f-", text=text)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return found.get("items", [found])


def pods_of(job):
    cluster = job["spec"].get("rayClusterSpec", job["spec"])
    return [group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", []))]


def created_for(job, namespace="default"):
    """The pods that the operator would make, with the containers that it adds, and the submitter's Job."""
    cluster = job["spec"].get("rayClusterSpec", job["spec"])
    groups = (cluster["headGroupSpec"], *cluster.get("workerGroupSpecs", []))
    head, *workers = templates = [copy.deepcopy(group["template"]) for group in groups]
    if cluster.get("enableInTreeAutoscaling"):
        context = cluster["autoscalerOptions"].get("securityContext")
        head["spec"]["containers"].append({"name": "autoscaler", "image": "ray", "securityContext": context})
    for worker in workers:
        context = worker["spec"]["containers"][0].get("securityContext")
        worker["spec"]["initContainers"] = [{"name": "wait-gcs-ready", "image": "ray", "securityContext": context}]
    named = {"name": "made", "namespace": namespace}
    made = []
    if job["kind"] == "RayJob":
        templates.append(job["spec"]["submitterPodTemplate"])
        spec = {**job["spec"]["submitterConfig"], "template": templates[-1]}
        made.append({"apiVersion": "batch/v1", "kind": "Job", "metadata": named, "spec": spec})
    for template in templates:
        metadata = template.get("metadata", {}) | named
        made.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    return made


def fits(pod, labels, taints=()):
    """Whether the scheduler's filters for node affinity and taints let the pod onto such a node."""

    def passes(test):
        return (labels.get(test["key"]) in test["values"]) == {"In": True, "NotIn": False}[test["operator"]]

    required = pod.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    terms = required["nodeSelectorTerms"] if required else [{"matchExpressions": []}]
    tolerated = {toleration["key"] for toleration in pod.get("tolerations", [])}
    return tolerated >= set(taints) and any(all(map(passes, term["matchExpressions"])) for term in terms)


def mount(config_map, pod, folder):
    """Lays a ConfigMap out as the kubelet does: links into a folder with a name of this pod's own."""
    files = {key: text.encode() for key, text in config_map["data"].items()}
    files |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
    own = Path(folder, f"..{secrets.token_hex(4)}")
    for item in pod["volumes"][0]["configMap"]["items"]:
        (own / item["path"]).parent.mkdir(parents=True, exist_ok=True)
        (own / item["path"]).write_bytes(files[item["key"]])
    Path(folder, "..data").symlink_to(own.name)
    for path in own.iterdir():
        Path(folder, path.name).symlink_to(f"..data/{path.name}")


def submit_command(job, address):
    """As KubeRay's BuildJobSubmitCommand pastes it together, for `bash -ce`."""
    from ruamel.yaml import YAML

    environment = json.dumps(json.dumps(YAML(typ="safe").load(job["spec"]["runtimeEnvYAML"])))
    return f"ray job submit --address {address} --runtime-env-json {environment} -- {job['spec']['entrypoint']} ;"

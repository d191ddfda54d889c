"""The container image, under Podman on the emulated host, with the rights of the chart's pod."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest
from harness import KEY, output_of, scratch_folder, spacelet

HERE = Path(__file__).parent
KVM_GROUP = 993
CONFIG = """
allow_builds = true

[profiles.default]
ceiling = "ceiling.toml"
timeout = "1h"
"""


@pytest.fixture(scope="module")
def folder():
    """It has the image's files in image/rootfs."""
    with scratch_folder() as folder:
        archive = f"oci-archive:{os.environ['SPACELET_IMAGE']}"
        output_of(["skopeo", "--insecure-policy", "copy", archive, "oci:layout:v1"], cwd=folder)
        output_of(["umoci", "unpack", "--image", "layout:v1", "image"], cwd=folder)
        yield folder


def podman_arguments(pod, image, folder):
    """What a kubelet would make of the pod. The device plugin's part is /dev/kvm."""
    [container] = pod["containers"]
    user, rights = pod["securityContext"], container["securityContext"]
    assert rights["readOnlyRootFilesystem"] and not rights["allowPrivilegeEscalation"]
    assert rights["capabilities"] == {"drop": ["ALL"]}
    return [
        "--read-only",
        "--read-only-tmpfs=false",
        "--security-opt=no-new-privileges",
        "--cap-drop=ALL",
        "--device=/dev/kvm",
        f"--user={user['runAsUser']}:{user['runAsGroup']}",
        *(f"--group-add={group}" for group in user["supplementalGroups"]),
        f"--memory={container['resources']['limits']['memory'].removesuffix('i')}",
        f"--stop-timeout={pod['terminationGracePeriodSeconds']}",
        *(f"--volume=/run/pod/{m['name']}:{m['mountPath']}" for m in container["volumeMounts"]),
        *(f"--env={variable}" for variable in [*image["Env"], f"SPACELET_API_KEY={KEY}"]),
        f"--workdir={image['WorkingDir']}",
        "--rootfs",
        str(folder / "image/rootfs"),
        *image["Entrypoint"],
        *container["args"],
    ]


def test_the_image_has_no_setting_of_the_machine_that_built_it(folder):
    etc = {path.name for path in (folder / "image/rootfs/etc").iterdir()}
    assert "passwd" in etc and not etc & {"apt", "hostname", "resolv.conf"}


def test_a_sandbox_runs_in_the_container_and_outlasts_it(release, folder):
    files = {"ceiling.toml": 'allow = ["example.com"]\n'}
    release.install(config=CONFIG, files=files, memory="4Gi", kvm={"group": KVM_GROUP})
    pod = release.pod()["spec"]
    inspect = ["skopeo", "inspect", "--config", "oci:layout:v1"]
    image = json.loads(output_of(inspect, cwd=folder))["config"]

    # As a kubelet lays out a Secret.
    (folder / "config/..data").mkdir(parents=True)
    for name, content in release.get("secret/spacelet-config")["data"].items():
        (folder / "config/..data" / name).write_bytes(base64.b64decode(content))
        (folder / "config" / name).symlink_to(f"..data/{name}")

    variables = {
        "SPACELET_API_KEY": KEY,
        "KVM_GROUP": str(KVM_GROUP),
        "FS_GROUP": str(pod["securityContext"]["fsGroup"]),
        # node.sh mounts file systems and changes /dev/kvm, so it must never run on this machine.
        "SPACELET_EMULATE": "always",
    }
    command = [spacelet(), "with-kvm", "--memory", "6G", "--", HERE / "node.sh"]
    output = subprocess.check_output(
        [*command, *podman_arguments(pod, image, folder)],
        cwd=folder,
        env=os.environ | variables,
        text=True,
        timeout=1500,
    )
    assert output.splitlines() == [
        "run: 42",
        "data: 42",
        "too large: 1 × 5120 MiB is over the limit of 100 running sandboxes and 4096 MiB",
        "built: 42",
        "exit status: 0",
        "after the restart: 42",
    ]

#!/bin/bash
# Runs on the emulated host for test_image.py. It starts the server's container with the given
# arguments of `podman run`, uses it, replaces it, and prints what it saw.
set -euo pipefail

readonly url=http://127.0.0.1:7820

prepare_node() {
  mount -t tmpfs tmpfs /run
  mount -t tmpfs tmpfs /var/lib
  chown "root:$KVM_GROUP" /dev/kvm
  chmod 660 /dev/kvm
  install -d -m 2775 -g "$FS_GROUP" "$TMPDIR/state"
  install -d -m 777 "$TMPDIR/tmp"
  mkdir /run/pod
  ln -s "$TMPDIR"/{state,tmp} "$PWD/config" /run/pod
}

in_podman() { podman --storage-driver vfs --cgroup-manager cgroupfs --events-backend none "$@"; }

start() {
  # The emulated host has no network device. Podman's default seccomp profile applies.
  in_podman run --detach --replace --name server --network host --log-driver k8s-file "$@" >&2
  until curl --silent --fail --noproxy '*' --output /dev/null "$url/readyz"; do
    [[ $(in_podman inspect --format '{{.State.Running}}' server) == true ]]
    sleep 10
  done
}

# Sends the body $3 to the path $2, and prints the response's field $1.
call() {
  curl --silent --show-error --noproxy '*' --header "Authorization: Bearer $SPACELET_API_KEY" "$url$2" --data "${@:3}" |
    tee /dev/stderr | jq --raw-output "$1"
}

[[ ${SPACELET_CLOCK:-} == emulated ]]
prepare_node
trap 'in_podman logs server >&2' EXIT
start "$@"
echo "run: $(call .stdout /v1/run '{"code": "print(6 * 7)"}')"
echo "data: $(call .stdout /v1/run '{"template": "data", "code": "import pandas; print(pandas.Series([6, 7]).prod())"}')"
echo "too large: $(call .detail /v1/sandboxes '{"memory_bytes": 5368709120}')"
call . /v1/templates/mine '{"dockerfile": "FROM base\nRUN echo 42 >/built"}' --request PUT >/dev/null
echo "built: $(call .stdout /v1/run '{"template": "mine", "code": "print(open(\"/built\").read())"}')"

box=/v1/sandboxes/$(call .id /v1/sandboxes '{}')
cells=$box/contexts/$(call .id "$box/contexts" '{"language": "python"}')/cells
call . "$cells" '{"code": "x = 21"}' >/dev/null
in_podman stop server >&2
echo "exit status: $(in_podman inspect --format '{{.State.ExitCode}}' server)"
start "$@"
echo "after the restart: $(call '.value["text/plain"]' "$cells" '{"code": "x * 2"}')"

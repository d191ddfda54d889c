#!/bin/bash
# Builds the base template's root disk into the folder $1. Steps are reported on descriptor 3.
set -euo pipefail

readonly out=$1
readonly packages=(
  bash ca-certificates e2fsprogs fuse3 locales mount netbase passwd procps sudo tzdata tzdata-legacy
  curl git iproute2 openssh-client wget
  bzip2 unzip xz-utils zip zstd
  file jq less make patch ripgrep sqlite3 strace tmux
  python3 python3-pip python3-venv python-is-python3 python3-ipython python3-matplotlib-inline
  nodejs npm
)

step() { echo "$*" >&3; }
fail() { echo "error: $*" >&2; exit 1; }

check_user_namespaces() {
  local name ids
  name=$(id -un)
  command -v newuidmap >/dev/null || fail "newuidmap is missing; run: sudo apt-get install uidmap"
  for ids in /etc/subuid /etc/subgid; do
    grep -qs "^$name:" "$ids" ||
      fail "$name has no range in $ids; run:" \
        "sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 $name"
  done
  unshare --user --map-root-user --mount true ||
    fail "user namespaces are not allowed here; allow them (see the sysctls" \
      "user.max_user_namespaces and kernel.unprivileged_userns_clone), or build as root"
}

# Copies mmdebstrap's messages to the log, and reports the main ones as steps.
report_steps() {
  local line in_main_install=0 unpacked=0 configured=0 total=0
  while IFS= read -r line; do
    printf '%s\n' "$line" >&2
    case $line in
      "I: running apt-get update"*) step "reading the package lists" ;;
      "I: downloading packages"*) step "downloading the essential packages" ;;
      "I: installing essential"*) step "installing the essential packages" ;;
      "I: installing remaining"*)
        step "downloading Python, Node and tools"
        in_main_install=1
        ;;
      *" newly installed, "*) total=${line#*, } total=${total%% *} ;;
      "Unpacking "*) ((!in_main_install)) || step "$((++unpacked))/$total unpacking packages" ;;
      "Setting up "*) ((!in_main_install)) || step "$((++configured))/$total setting up packages" ;;
      "I: creating tarball"*) step "packing the disk" ;;
    esac
  done
}

# In unshare mode the mounts are private, so none outlives a killed build. Root in a container
# may lack the right to unshare; it cannot mount either, and mmdebstrap then does without.
mode=unshare
if ((EUID != 0)); then
  check_user_namespaces
elif ! unshare --mount true; then
  mode=root
fi

# The namespace's root is another user, who may not be able to read this folder or a private
# TMPDIR. So hooks get their files through mmdebstrap's `upload`, and the tree is in /var/tmp.
# shellcheck disable=SC2016 # mmdebstrap's shell expands $1.
bootstrap() {
  TMPDIR=/var/tmp mmdebstrap --verbose --mode="$mode" --variant=apt --format=tar \
    --architectures=amd64 --include="${packages[*]}" \
    --aptopt='Acquire::Retries "3"' --aptopt='Acquire::Languages "none"' \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-include=/usr/share/man/man[1-9]' \
    --customize-hook='upload customize.sh /customize.sh' \
    --customize-hook='chroot "$1" /usr/bin/env -i /bin/bash /customize.sh' \
    --customize-hook='rm "$1/customize.sh"' \
    trixie - ${SPACELET_DEBIAN_MIRROR:+"$SPACELET_DEBIAN_MIRROR"}
}

pack() {
  # Files are not compressed: every guest would spend longer unpacking them than reading them.
  # Version 4.5 can give a file the wrong bytes when it looks for duplicates.
  # With the export table, overlayfs keeps a file's inode number when the file is first changed.
  sqfstar -quiet -no-progress -exit-on-error -comp lz4 -noD -noF -b 64K -mem 256M -no-duplicates \
    -exports -root-mode 755 -root-uid 0 -root-gid 0 "$out/root.squashfs"
}

umask 022
{ bootstrap 2>&1 >&4 | report_steps >&2; } 4>&1 | pack

#!/bin/bash
# Builds the guest kernel from ./config into the folder $1. Steps are reported on descriptor 3.
set -euo pipefail

readonly out=$1
readonly package=linux-source-6.12
readonly upstream_url=https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.12.114.tar.xz
readonly upstream_sha256=7a8589912bd7a8adb07fed074283652cf482a35facef8954554654f0154b4af3
# Only the progress report depends on this.
readonly expected_objects=1010

step() { echo "$*" >&3; }
fail() { echo "error: $*" >&2; exit 1; }

# Unpacks the tarball on standard input, without 400 MB of graphics registers.
unpack() {
  tar -xJ -C "$tree" --strip-components=1 --no-same-owner --exclude=asic_reg
}

fetch_source() {
  step "fetching the source"
  if [[ -r /usr/src/$package.tar.xz ]]; then
    origin="Debian's $package"
    unpack <"/usr/src/$package.tar.xz"
  elif command -v apt-get >/dev/null && apt-get download "$package"; then
    origin="Debian's $package $(dpkg-deb --field "$package"_*.deb Version)"
    dpkg-deb --fsys-tarfile "$package"_*.deb | tar -xO "./usr/src/$package.tar.xz" | unpack
  else
    origin=$upstream_url
    curl --fail --silent --show-error --location --retry 3 -o linux.tar.xz "$upstream_url" ||
      fail "cannot download $upstream_url; on Debian, run: sudo apt-get update"
    sha256sum --check --quiet <<<"$upstream_sha256  linux.tar.xz" ||
      fail "$upstream_url does not have the pinned checksum"
    unpack <linux.tar.xz
  fi
}

# Applies the sed command $2 to the file $1, which it must change.
patch_file() {
  sed -i.orig "$2" "$tree/$1"
  ! cmp -s "$tree/$1" "$tree/$1.orig" || fail "cannot patch $1"
}

patch_source() {
  # overlayfs keeps its layers' inode numbers apart with the top two bits, and JavaScript's numbers
  # would round such a value. With 16 bits the layer's number starts at bit 49.
  patch_file fs/overlayfs/super.c 's/\(xino_mode = \)\(ilog2(ofs->numfs - 1) + 2\);/\1max_t(int, \2, 16);/'
  # overlayfs keeps inode numbers and hard links only if its lower layers differ in their UUIDs, and
  # a squashfs has none. The first disk's stays zero, as saved sandboxes have recorded it.
  patch_file fs/squashfs/super.c 's/sb->s_op = &squashfs_super_ops;/& sb->s_uuid.b[0] = MINOR(sb->s_dev);/'
}

add_own_source() {
  cp free_pages.c gather_pages.c spacelet.h "$tree/mm/"
  echo 'obj-y += free_pages.o gather_pages.o' >>"$tree/mm/Makefile"
}

# Kconfig silently drops an option whose dependencies are unmet.
check_config() {
  local line dropped=()
  while read -r line; do
    case $line in
      CONFIG_*=n) ! grep -q "^${line%n}" "$tree/.config" || dropped+=("$line") ;;
      CONFIG_*) grep -qxF "$line" "$tree/.config" || dropped+=("$line") ;;
    esac
  done <config
  ((${#dropped[@]} == 0)) || fail "these kernel options did not take effect: ${dropped[*]}"
}

# The caller's environment must not steer the build, and the result must not name this host.
kernel_make() {
  env -i PATH="$PATH" HOME="${HOME:-/}" KBUILD_BUILD_USER=spacelet KBUILD_BUILD_HOST=spacelet \
    KBUILD_BUILD_TIMESTAMP="$(date -u -d @0)" make -C "$tree" ARCH=x86_64 -j"$(nproc)" "$@"
}

count_objects() {
  local line count=0
  while IFS= read -r line; do
    printf '%s\n' "$line"
    if [[ $line == "  CC "* ]] && ((++count <= expected_objects)); then
      step "$count/$expected_objects compiling"
    fi
  done
}

# The kernel's makefiles cannot work under a path with spaces or punctuation, even through a link.
tree=$(pwd -P)/linux
if [[ $tree == *[^A-Za-z0-9/._-]* ]]; then
  tree=$(mktemp -d /var/tmp/spacelet-kernel.XXXXXX)
  trap 'trap "" TERM; rm -rf "$tree"' EXIT
fi
mkdir -p "$tree"

fetch_source
patch_source
add_own_source

step "configuring"
cp config "$tree/spacelet.config"
kernel_make KCONFIG_ALLCONFIG=spacelet.config allnoconfig
check_config

step "compiling"
kernel_make vmlinux | count_objects

strip -o "$out/vmlinux" "$tree/vmlinux"
cp "$tree/.config" "$out/config"
echo "Linux $(<"$tree/include/config/kernel.release") from $origin" >"$out/source"

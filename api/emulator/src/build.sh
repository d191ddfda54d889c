#!/bin/bash
# Puts the emulated host's kernel and modules in the folder $1. Steps are reported on descriptor 3.
set -euo pipefail

readonly out=$1
readonly wanted=(virtio_pci virtio_console virtio_blk 9pnet_virtio 9p crc32c_generic ext4 kvm_amd)
readonly signature_mark='~Module signature appended~'

step() { echo "$*" >&3; }
fail() { echo "error: $*" >&2; exit 1; }

# The generic flavour, since the cloud one has no 9p. Names end in +deb12-amd64 on Debian 12, and
# in +deb13-amd64 or +deb13+1-amd64 on Debian 13.
newest_package() {
  command -v apt-cache >/dev/null || return 0
  apt-cache pkgnames linux-image-6.12. |
    sed -nE '/^linux-image-6\.12\.[0-9]+(\+(deb[0-9]+|bpo)(\+[0-9]+)?)?-amd64-unsigned$/p' |
    sort -V | tail -n 1
}

use_package() {
  step "fetching $1"
  apt-get download "$1" || fail "cannot download $1; run: sudo apt-get update"
  step "unpacking"
  root=$PWD/package
  dpkg-deb -x ./*.deb "$root"
  [[ -e $root/lib ]] || ln -s usr/lib "$root/lib"
  release=$(ls "$root/lib/modules")
  depmod -b "$root" "$release"
}

find_image() {
  for image in "$root"/{boot/vmlinuz-"$release",lib/modules/"$release"/vmlinuz}; do
    [[ -r $image ]] && return
  done
  return 1
}

# Copies standard input, decompressed as the bytes at offset $2 of the file $1 call for.
decompress_like() {
  case $(od -An -tx1 -j"$2" -N2 "$1") in
    " 28 b5") zstd -dc ;;
    " fd 37") xz -dc ;;
    " 1f 8b") gzip -dc ;;
    *) cat ;;
  esac
}

header_field() { od -An -tu"$2" -j"$(($1))" -N"$2" "$image"; }

# QEMU starts a plain ELF kernel at its PVH entry, which spares the software CPU the decompression.
install_kernel() {
  local start length
  start=$((($(header_field 0x1f1 1) + 1) * 512 + $(header_field 0x248 4)))
  # The payload's last four bytes hold its decompressed size.
  length=$(($(header_field 0x24c 4) - 4))
  if grep -qsx CONFIG_PVH=y "$root/boot/config-$release" &&
    dd if="$image" iflag=skip_bytes,count_bytes bs=1M skip="$start" count="$length" status=none |
    decompress_like "$image" "$start" >"$out/kernel" &&
    [[ $(head -c 4 "$out/kernel") == $'\x7fELF' ]]; then
    return
  fi
  cp "$image" "$out/kernel"
}

# The names sort in the order of loading.
install_modules() {
  local plan verb path file order=100
  plan=$(modprobe -C /dev/null -d "${root:-/}" -S "$release" -a --show-depends "${wanted[@]}") ||
    fail "the emulated host needs a kernel with these modules, which $release lacks: ${wanted[*]}"
  mkdir "$out/modules"
  while read -r verb path; do
    # crc32c-intel is only a suggestion, and slower than the generic one on a software CPU.
    [[ $verb == insmod && $path != *crc32c-intel* ]] || continue
    file=${path##*/}
    file=$out/modules/$((order++))-${file%.ko*}.ko
    # shellcheck disable=SC2094 # both only read it
    decompress_like "$path" 0 <"$path" >"$file"
    # The kernel spends no time on type information and a signature that it can't find.
    sed -i 's/\x00\.BTF\x00/\x00.OFF\x00/' "$file"
    if [[ $(tail -c 28 "$file" | tr -d '\0') == "$signature_mark" ]]; then
      truncate -s -28 "$file"
    fi
  done < <(awk '!seen[$0]++' <<<"$plan")
}

root='' release=$(uname -r)
package=$(newest_package)
[[ -z $package ]] || use_package "$package"
find_image || fail "the emulated host needs Debian's linux-image-6.12 package (run: sudo apt-get" \
  "update), or an installed kernel that you can read at /boot/vmlinuz-$release"
install_kernel
install_modules

#!/bin/bash
# Lays out, in the current folder, a registry with one package that says hello.
# Usage: publish.sh pip|npm|apt [URL]
set -euo pipefail

site=$PWD url=${2:-https://site.test}
cd "$(mktemp -d)"

for_pip() {
  local wheel=greeting-1.0-py3-none-any.whl info=greeting-1.0.dist-info
  mkdir -p "$info" "$site/simple/greeting"
  echo 'print("hello")' >greeting.py
  printf '%s\n' 'Metadata-Version: 2.1' 'Name: greeting' 'Version: 1.0' >"$info/METADATA"
  printf '%s\n' 'Wheel-Version: 1.0' 'Root-Is-Purelib: true' 'Tag: py3-none-any' >"$info/WHEEL"
  printf '%s,,\n' greeting.py "$info"/{METADATA,WHEEL,RECORD} >"$info/RECORD"
  python3 -m zipfile -c "$site/$wheel" greeting.py "$info"
  echo "<!DOCTYPE html><a href='/$wheel'>$wheel</a>" >"$site/simple/greeting/index.html"
}

for_npm() {
  local tarball=greeting-1.0.0.tgz fields='"name": "greeting", "version": "1.0.0"'
  mkdir package
  echo 'console.log("hello");' >package/index.js
  echo "{$fields}" >package/package.json
  tar -czf "$site/$tarball" package
  cat >"$site/greeting" <<END
{
  "name": "greeting",
  "dist-tags": {"latest": "1.0.0"},
  "versions": {"1.0.0": {$fields, "dist": {"tarball": "$url/$tarball"}}}
}
END
}

for_apt() {
  local deb=$site/debian/greeting.deb
  mkdir -p tree/DEBIAN tree/usr/bin "$site/debian" "$site/empty"
  printf '%s\n' '#!/bin/sh' 'echo hello' >tree/usr/bin/greeting
  chmod +x tree/usr/bin/greeting
  printf '%s\n' 'Package: greeting' 'Version: 1.0' 'Architecture: all' \
    'Maintainer: test <test@example.com>' 'Description: Says hello' >tree/DEBIAN/control
  dpkg-deb --root-owner-group -Zgzip --build tree "$deb"
  cat tree/DEBIAN/control - >"$site/debian/Packages" <<END
Filename: greeting.deb
Size: $(wc -c <"$deb")
SHA256: $(sha256sum <"$deb" | cut -c -64)
END
  touch "$site/empty/Packages"
}

"for_$1"

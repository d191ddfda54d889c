#!/bin/bash
# Finishes the base template. Runs as root inside it, once the packages are installed.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin
readonly packages=/usr/lib/python3/dist-packages

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
cat >/etc/sudoers.d/user <<'END'
user ALL=(ALL:ALL) NOPASSWD: ALL
Defaults env_keep += "NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_FILE"
END
chmod 0440 /etc/sudoers.d/user

# A sandbox is thrown away, so pip has no system to protect. The diversion outlasts upgrades.
for marker in /usr/lib/python3*/EXTERNALLY-MANAGED; do
  dpkg-divert --quiet --local --rename --divert "$marker.disabled" --add "$marker"
done

# pip refuses to upgrade a package that has no list of its files, and Debian leaves the lists out.
# With an empty one, pip installs the newer version in /usr/local and leaves Debian's alone.
for metadata in "$packages"/*.dist-info; do
  [[ -e $metadata/RECORD ]] || touch "$metadata/RECORD"
done

# IPython's dependencies bring type stubs for 200 libraries that are not installed.
dpkg --listfiles python3-typeshed | grep -x "$packages/[^/]*" | xargs rm -rf

echo 'en_US.UTF-8 UTF-8' >>/etc/locale.gen
locale-gen

# The user cannot write bytecode beside these modules, so each import would compile them again.
python3 -m compileall -q /usr/lib/python3*

# Documentation from the first packages, which are unpacked before dpkg's filters apply.
find /usr/share -regex '/usr/share/\(info\|locale\|man\)/.*' ! -type d -delete
find /usr/share/doc -type f ! -name copyright -delete

# What came from the build host. guest-init writes its own.
rm -f /etc/hostname /etc/resolv.conf
touch /etc/hostname /etc/resolv.conf
find /etc/apt -name '*.list' -exec sed -i 's|://[^/ ]*@|://|' {} + # A mirror's password.
find /var/log -type f -delete
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old

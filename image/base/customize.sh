#!/bin/bash
# Finishes the base template. Runs as root inside it, once the packages are installed.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user

# A sandbox is thrown away, so pip has no system to protect. The diversion outlasts upgrades.
for marker in /usr/lib/python3*/EXTERNALLY-MANAGED; do
  dpkg-divert --quiet --local --rename --divert "$marker.disabled" --add "$marker"
done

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

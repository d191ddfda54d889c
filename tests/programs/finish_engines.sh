#!/bin/bash
# The last step of scripts/test-template, as root inside the image.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user

java --module jdk.compiler/com.sun.tools.javac.Main /opt/Fetch.java

# A container's root file system.
mkdir -p /tmp/container/bin
cp /usr/bin/busybox /tmp/container/bin
chroot /tmp/container /bin/busybox --install -s /bin
tar -cf /opt/container.tar -C /tmp/container .
rm -r /tmp/container

find /etc/ssl/certs -maxdepth 1 ! -type d -delete

#!/bin/sh
set -eu
if ! command -v apt-get >/dev/null; then
  echo "this image has no apt-get; install packages with its own manager, in a run step" >&2
  exit 127
fi
export DEBIAN_FRONTEND=noninteractive
# An image often names a mirror that this machine does not, such as one for security updates.
apt-get -q -o APT::Update::Error-Mode=any update ||
  echo "warning: going on without the sources that failed; if one was denied, build again with --allow HOST --no-cache" >&2
apt-get -q -y --no-install-recommends install -- "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*

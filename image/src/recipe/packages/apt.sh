#!/bin/sh
set -eu
if ! command -v apt-get >/dev/null; then
  echo "this image has no apt-get; install packages with its own manager, in a run step" >&2
  exit 127
fi
export DEBIAN_FRONTEND=noninteractive
# By default, a source that cannot be reached is only a warning.
apt-get -q -o APT::Update::Error-Mode=any update
apt-get -q -y --no-install-recommends install -- "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*

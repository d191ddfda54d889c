#!/bin/sh
set -eu
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_INPUT=1 PIP_ROOT_USER_ACTION=ignore
if ! python3 -c 'import pip' 2>/dev/null; then
  echo "this image has no python3 with pip; on Debian, add python3-pip to the apt packages" >&2
  exit 127
fi
exec python3 -m pip install --no-cache-dir -- "$@"

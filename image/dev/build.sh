#!/bin/bash
# Builds the dev template's root disk: base's script, with more packages.
set -euo pipefail

readonly dev_packages=(build-essential pkgconf python3-dev)

mmdebstrap() {
  command mmdebstrap "$@" --include="${dev_packages[*]}"
}

# shellcheck source=image/base/build.sh
source ./base.sh

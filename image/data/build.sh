#!/bin/bash
# Builds the data template's root disk: base's script, with more packages and a last step.
set -euo pipefail

readonly data_packages=(
  python3-numpy python3-pandas python3-matplotlib python3-scipy python3-openpyxl
  python3-jinja2 libopenblas0-pthread
)

# Hooks run in the order given, so these follow base's. Options may follow the positionals.
# shellcheck disable=SC2016 # mmdebstrap's shell expands $1.
mmdebstrap() {
  command mmdebstrap "$@" --include="${data_packages[*]}" \
    --customize-hook='mkdir "$1/etc/spacelet"' \
    --customize-hook='copy-in warm.py rehearsal.py spacelet_charts.py finish.sh /etc/spacelet' \
    --customize-hook='chroot "$1" /usr/bin/env -i /bin/bash /etc/spacelet/finish.sh' \
    --customize-hook='rm "$1/etc/spacelet/finish.sh"'
}

# shellcheck source=image/base/build.sh
source ./base.sh

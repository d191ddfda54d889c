#!/bin/bash
# Builds the data template's root disk: base's script, with more packages and a last step.
set -euo pipefail

readonly data_packages=(
  python3-numpy python3-pandas python3-matplotlib python3-scipy python3-openpyxl
  python3-jinja2 libopenblas0-pthread fonts-wqy-microhei
  python3-nbformat python3-pil python3-requests python3-seaborn python3-sklearn python3-sympy
)
readonly own_files=(finish.sh rehearsal.py spacelet_charts.py spacelet_pyarrow.py warm.py)

# This machine's pip fetches them, since it has the user's index and certificates.
echo "downloading Python packages" >&3
pip3 download --no-input --disable-pip-version-check --dest wheels --require-hashes --no-deps \
  --only-binary :all: --python-version 3.13 --platform manylinux_2_28_x86_64 \
  --requirement requirements.txt

# Hooks run in the order given, so these follow base's. Options may follow the positionals.
# shellcheck disable=SC2016 # mmdebstrap's shell expands $1.
mmdebstrap() {
  command mmdebstrap "$@" --include="${data_packages[*]}" \
    --customize-hook='mkdir "$1/etc/spacelet"' \
    --customize-hook="copy-in ${own_files[*]} wheels /etc/spacelet" \
    --customize-hook='chroot "$1" /usr/bin/env -i /bin/bash /etc/spacelet/finish.sh' \
    --customize-hook='rm "$1/etc/spacelet/finish.sh"'
}

# shellcheck source=image/base/build.sh
source ./base.sh

#!/bin/bash
# Finishes the data template. Runs as root inside it, after base's last step.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin
readonly packages=/usr/lib/python3/dist-packages

chown -R root:root /etc/spacelet
chmod -R u=rwX,go=rX /etc/spacelet

# Applies the sed script $2 to the file $1, and fails if that changes nothing.
edit() {
  local before
  before=$(<"$1")
  sed -i "$2" "$1"
  [[ $(<"$1") != "$before" ]] || { echo "error: cannot edit $1" >&2; exit 1; }
  python3 -m compileall -qf "$1"
}

pip install --quiet --no-index --no-deps --no-cache-dir --no-warn-script-location \
  --root-user-action ignore /etc/spacelet/wheels/*
rm -r /etc/spacelet/wheels

# The libraries' own test suites, which are a large part of their size.
rm -rf "$packages"/{pandas,matplotlib}/tests /usr/local/lib/python3*/dist-packages/pyarrow/tests
find "$packages"/{scipy,sklearn,sympy} -type d -name tests -prune -exec rm -rf {} +

mv /etc/spacelet/spacelet_*.py "$packages"
python3 -m compileall -q "$packages"/spacelet_*.py

# pandas loads pyarrow at its first use, and not when it is imported. Its lists of Arrow types are
# only for its own test suite.
# shellcheck disable=SC2016 # `$a` is for sed.
edit "$packages"/pandas/__init__.py '/^from __future__ import annotations$/a __import__("spacelet_pyarrow").defer()
$a __import__("spacelet_pyarrow").stop_deferring()'
edit "$packages"/pandas/_testing/__init__.py 's/^if not pa_version_under10p1:$/if False:/'
python3 -c 'import pandas, sys; assert "pyarrow" not in sys.modules'

# The last resort for Chinese, Japanese and Korean. As a setting it would be lost to any program or
# style that names a font, as seaborn's themes do.
font=/usr/share/fonts/truetype/wqy/wqy-microhei.ttc
edit "$packages"/matplotlib/font_manager.py \
  "s|^        return fpaths$|        return [*fpaths, '$font'] if fontext == 'ttf' else fpaths|"

# Also builds the list of fonts, which takes longer than drawing a chart.
settings=$(
  setpriv --reuid user --regid user --clear-groups env HOME=/home/user \
    python3 -c 'import matplotlib.font_manager; print(matplotlib.matplotlib_fname())'
)
sed -i --follow-symlinks '/^#\?backend *:/d' "$settings"
echo 'backend: module://spacelet_charts' >>"$settings"

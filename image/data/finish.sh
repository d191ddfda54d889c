#!/bin/bash
# Finishes the data template. Runs as root inside it, after base's last step.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin
readonly packages=/usr/lib/python3/dist-packages

chown -R root:root /etc/spacelet
chmod -R u=rwX,go=rX /etc/spacelet

# The libraries' own test suites, which are a large part of their size.
rm -rf "$packages"/{pandas,matplotlib}/tests
find "$packages"/scipy -type d -name tests -prune -exec rm -rf {} +

mv /etc/spacelet/spacelet_charts.py "$packages"
python3 -m compileall -q "$packages"/spacelet_charts.py

# Also builds the list of fonts, which takes longer than drawing a chart.
settings=$(
  setpriv --reuid user --regid user --clear-groups env HOME=/home/user \
    python3 -c 'import matplotlib.font_manager; print(matplotlib.matplotlib_fname())'
)
sed -i --follow-symlinks '/^#\?backend *:/d' "$settings"
echo 'backend: module://spacelet_charts' >>"$settings"

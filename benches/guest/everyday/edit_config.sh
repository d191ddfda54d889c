#!/bin/bash
set -euo pipefail
file=$(mktemp)
cat >"$file" <<END
# settings
port=8080
debug=false
END
sed -i 's/debug=false/debug=true/' "$file"
grep -v '^#' "$file"
rm "$file"

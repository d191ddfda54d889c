#!/bin/bash
set -e
describe() {
  local name=$1
  printf '%-8s %d\n' "${name^^}" $((${#name} * 2))
}
names=(ash birch cedar)
for name in "${names[@]}"; do
  if [[ $name != b* ]]; then describe "$name"; fi
done >trees.txt
echo "lines: $(wc -l <trees.txt)"

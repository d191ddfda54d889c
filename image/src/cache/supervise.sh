#!/bin/bash
# Runs ./build.sh in a process group that ends when the script does or when standard input closes,
# which happens however the caller dies. Standard output becomes the script's descriptor 3.

exec 3>&1 >&2

stop_group() {
  kill -TERM -- "-$group" || return 0
  # Time for the script and its tools to delete their temporary files.
  for _ in {1..100}; do
    kill -0 -- "-$group" || return 0
    sleep 0.05
  done
  kill -KILL -- "-$group"
} 2>/dev/null 3>&-

set -m
bash build.sh "$1" </dev/null &
group=$!
set +m

{
  read -r _
  stop_group
} <&0 3>&- &
watchdog=$!

wait "$group"
status=$?
stop_group
{
  kill -KILL "$watchdog"
  wait "$watchdog"
} 2>/dev/null
exit "$status"

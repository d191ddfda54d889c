#!/bin/bash
# Runs ./build.sh in a process group that ends when the script does or when standard input closes,
# which happens however the caller dies. Standard output becomes the script's descriptor 3.

# Only the script writes to the log: bash's notice of its end could be taken for its error.
exec 3>&1 4>&2 &>/dev/null

stop_group() {
  kill -TERM -- "-$group" || return 0
  # Time for the script and its tools to delete their temporary files.
  for _ in {1..100}; do
    kill -0 -- "-$group" || return 0
    sleep 0.05
  done
  kill -KILL -- "-$group"
} 3>&-

set -m
bash build.sh "$1" </dev/null >&4 2>&4 4>&- &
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
kill -KILL "$watchdog"
wait "$watchdog"
exit "$status"

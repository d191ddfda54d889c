#!/bin/sh
# Usage: hand-over STAND_IN_UID USER[:GROUP] PATH...
set -eu
stand_in=$1 owner=$2
shift 2
case $owner in
  *:*) ;;
  *) owner=$owner:$(id -g "$owner") ;;
esac
for path; do
  if [ -e "$path" ]; then
    find -H "$path" -xdev -user "$stand_in" -exec chown -h "$owner" {} +
  fi
  while path=${path%/*} && [ -d "$path" ]; do
    find -H "$path" -maxdepth 0 -user "$stand_in" -exec chown -h "$owner" {} +
  done
done

#!/bin/sh
set -eu
if ! command -v npm >/dev/null; then
  echo "this image has no npm; on Debian, add npm to the apt packages" >&2
  exit 127
fi
npm_config_cache=$(mktemp -d)
trap 'rm -rf "$npm_config_cache"' EXIT
export npm_config_cache
npm install --global -- "$@"
# Both require and import look here, from any folder.
if [ ! -e /node_modules ] && [ ! -L /node_modules ]; then
  ln -s "$(npm root --global)" /node_modules
fi
# npm installs into the nearest such folder, which must not be root's for a sandbox's own packages.
for folder in "$PWD" /home/user; do
  if [ -d "$folder" ] && [ ! -e "$folder/node_modules" ]; then
    mkdir "$folder/node_modules"
    chown "$(stat -c %u:%g "$folder")" "$folder/node_modules"
  fi
done

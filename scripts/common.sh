# shellcheck shell=bash
# What the scripts share. Sourcing it enters the checkout.

# Resolved first, because it may be relative to where the caller stood.
if [[ -n ${CARGO_TARGET_DIR:-} ]]; then
  CARGO_TARGET_DIR=$(realpath -m -- "$CARGO_TARGET_DIR")
fi
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." || exit

# rustup's tools come first, even before the next login: the system's Rust may be too old.
PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH

say() { echo "==> $*" >&2; }
fail() { echo "error: $*" >&2; exit 1; }

# Where tools and build products are kept between checkouts.
dev_cache() { echo "${XDG_CACHE_HOME:-$HOME/.cache}/spacelet-dev"; }

# Prints the folder of a virtual environment with these requirements files installed.
python_environment() {
  local venv
  venv=$(dev_cache)/python-$(cat -- "$@" | sha256sum | cut -c 1-12)
  if [[ ! -e $venv/complete ]] || ! "$venv/bin/python" -m pip --version &>/dev/null; then
    say "Installing into $venv: $(cat -- "$@" | xargs)"
    python3 -m venv --clear "$venv" >&2 || return
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "${@/#/-r}" >&2 || return
    touch "$venv/complete"
  fi
  echo "$venv"
}

# Makes the folder $1, with the packages after it from conda-forge.
conda_install() {
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2
}

# Prints the folder of this version of a program that is written in Rust. With a third argument,
# conda-forge has it, which spares compiling it where micromamba is installed.
cargo_tool() {
  local name=$1 version=$2 is_packaged=${3:-} root
  root=$(dev_cache)/$name-$version
  if ! "$root/bin/$name" --version &>/dev/null; then
    say "Installing into $root"
    rm -rf -- "$root"
    if [[ -z $is_packaged ]] || ! command -v micromamba >/dev/null || ! conda_install "$root" "$name=$version"; then
      # Unoptimized, since it runs for less time than optimizing it would take.
      env -u CARGO_TARGET_DIR cargo install --quiet --locked --debug --root "$root" "$name@$version" >&2 || return
    fi
  fi
  echo "$root/bin"
}

install_node_modules() {
  if ! cmp --silent package-lock.json node_modules/.installed-lock.json; then
    say "Installing into node_modules: the linters and the E2B SDKs"
    npm ci --ignore-scripts --no-audit --no-fund --prefer-offline --loglevel=error
    cp package-lock.json node_modules/.installed-lock.json
  fi
}

# Cargo's output folder, wherever the environment or a config file has put it.
target_dir() {
  cargo metadata --no-deps --format-version 1 | sed -E 's/.*"target_directory":"([^"]*)".*/\1/'
}

project_version() { sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml; }

# Builds the command, unless SPACELET_BINARY names one, and exports its path in that variable.
use_spacelet_binary() {
  if [[ -z ${SPACELET_BINARY:-} ]]; then
    cargo build --locked -p spacelet-api
    SPACELET_BINARY=$(target_dir)/debug/spacelet
  fi
  SPACELET_BINARY=$(realpath -- "$SPACELET_BINARY")
  export SPACELET_BINARY
}

lacks_kvm_access() { [[ -e /dev/kvm && ! -w /dev/kvm && $(stat -c %G /dev/kvm) == kvm ]]; }
# In the system's records, which a login that is under way doesn't follow.
is_in_kvm_group() { [[ " $(id -nG "$(id -un)") " == *" kvm "* ]]; }

# Runs a command with the group kvm, if that was joined after logging in.
with_kvm_group() {
  if lacks_kvm_access && is_in_kvm_group; then
    say "Using the group kvm for now; log in again to have it everywhere"
    sg kvm -c "${*@Q}"
  else
    "$@"
  fi
}

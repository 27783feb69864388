# shellcheck shell=bash
# What the scripts in this folder share. Sourcing it moves to the root of the repository.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin"

fail() {
  echo "error: $*" >&2
  exit 1
}

# need PROGRAM:PACKAGE...  installs the Debian package of each program that is missing. PROGRAM may be a glob.
need() {
  local pair missing=() as_root=()
  for pair in "$@"; do
    command -v "${pair%:*}" >/dev/null || compgen -G "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  command -v apt-get >/dev/null || fail "install these, or what your system calls them: ${missing[*]}"
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# What it takes to build Limen and to run a session through it.
need_basics() {
  command -v cargo >/dev/null || fail "install Rust 1.95 or later: https://rustup.rs"
  need cc:build-essential git:git ssh:openssh-client sshd:openssh-server
}

# The folder that cargo builds a profile into.
built() {
  realpath "${CARGO_TARGET_DIR:-target}/$1"
}

# Runs a command where only loopback exists and every child dies with it, if this user may make such a place.
isolated() {
  local unshare=(unshare --net --pid --mount-proc --fork --kill-child)
  if "${unshare[@]}" true 2>/dev/null; then
    "${unshare[@]}" bash -c 'ip link set lo up && "$@"; exit $?' isolated "$@"
  else
    "$@"
  fi
}

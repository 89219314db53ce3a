# Shared by the scripts in this folder, which run from the repository's root.
set -euo pipefail
shopt -s inherit_errexit

CACHE="${XDG_CACHE_HOME:-$HOME/.cache}/keepwarm-ci"
WORK="$(mktemp -d)"
SERVICE_PIDS=()

clean_up() {
    for pid in "${SERVICE_PIDS[@]}"; do
        kill "$pid" 2>/dev/null || true
        wait "$pid" 2>/dev/null || true
    done
    rm -rf "$WORK"
}
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

step() { printf '\n== %s (%d s)\n' "$*" "$SECONDS"; }

fail() {
    echo "error: $*" >&2
    exit 1
}

# make_venv DIR PIP_ARGUMENTS...
make_venv() {
    python3 -m venv "$1"
    "$1/bin/pip" install -q "${@:2}"
}

# cached NAME COMMAND...: runs `COMMAND... $CACHE/NAME` unless an earlier run completed it.
# A stamp commits the entry, not a rename, because a conda environment cannot be moved.
cached() (
    entry="$CACHE/$1"
    mkdir -p "$CACHE"
    exec 9>"$entry.lock"
    flock 9
    if [[ ! -e "$entry/.complete" ]]; then
        rm -rf "$entry"
        "${@:2}" "$entry"
        touch "$entry/.complete"
    fi
)

# conda_env SPEC DIR
conda_env() {
    command -v micromamba >/dev/null || fail "micromamba must be on PATH to install $1"
    micromamba create -q -y -p "$2" -c conda-forge "$1"
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

# start_service NAME PROBE COMMAND...: returns once PROBE succeeds; the service stops on exit.
start_service() {
    local name="$1" probe="$2" deadline=$((SECONDS + 120))
    "${@:3}" >"$WORK/$name.log" 2>&1 &
    local pid=$!
    SERVICE_PIDS+=("$pid")
    until "$probe" >/dev/null 2>&1; do
        if ! kill -0 "$pid" 2>/dev/null || ((SECONDS > deadline)); then
            tail -n 40 "$WORK/$name.log" >&2
            fail "$name did not start"
        fi
        sleep 0.5
    done
}

# loopback_only COMMAND...: runs it where nothing but this machine's loopback can be reached.
loopback_only() {
    need_program ip iproute2
    unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

# need_program PROGRAM DEBIAN_PACKAGE
need_program() {
    command -v "$1" >/dev/null && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$2"
}

# readme_command COMMAND: runs it, provided that the README gives it word for word.
readme_command() {
    grep -qF -- "$1" README.md || fail "README.md does not give this command: $1"
    bash -c "$1"
}

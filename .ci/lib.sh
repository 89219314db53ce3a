# Shared by the scripts in this folder, which run from the repository's root.
set -euo pipefail
shopt -s inherit_errexit
unset PYTHONDONTWRITEBYTECODE # or each program that a test starts compiles the SDKs again

CACHE="${XDG_CACHE_HOME:-$HOME/.cache}/keepwarm-ci"
WORK="$(mktemp -d)"
SERVICE_PIDS=()
OLDEST_PYTHON=3.11
NEWEST_PYTHON=3.15
DATA="${TEST_DATA_DIR:-../shared/data}"
LLAMA_CONVERTER=../shared/tools/smollm_to_gguf.py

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

# dev_venv: makes $DEV, which has every extra but the frameworks. Stages share it and never change it.
DEV="$WORK/dev"
dev_venv() { [[ -d "$DEV" ]] || make_venv "$DEV" --no-compile -e '.[all,lint,test]'; }

# venv_over_dev DIR: sees the packages of $DEV, under whatever is installed in it.
venv_over_dev() {
    local packages='import site; print(site.getsitepackages()[0])'
    dev_venv
    python3 -m venv "$1"
    echo "import site; site.addsitedir('$("$DEV/bin/python" -c "$packages")')" \
        >"$("$1/bin/python" -c "$packages")/dev.pth"
}

# use_python VERSION: makes it `python3`, from conda-forge unless it is already.
use_python() {
    [[ "$(python3 --version)" == "Python $1."* ]] && return
    cached "python-$1" conda_env "python=$1"
    PATH="$CACHE/python-$1/bin:$PATH"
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

# prepare_tests: starts every service once, and sets the options of a whole run of the tests.
prepare_tests() {
    [[ -z "${WHOLE_RUN:-}" ]] || return 0
    for service in .ci/services/*.sh; do
        source "$service"
    done
    # The frameworks and dashboard stages run the files that are left out here.
    WHOLE_RUN='-n 2'
    WHOLE_RUN+=' --ignore=tests/clients/test_frameworks.py --ignore=tests/dashboard/test_browser.py'
    WHOLE_RUN+=" --ignore=tests/clients/test_aiobotocore.py"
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

# Each way to install the last commit gives a working demo, with no SDK and no checkout at hand.
need_program git git
git clone -q . "$WORK/clone"

make_venv "$WORK/build" 'build~=1.6'
# The wheel is built from the source archive, which checks that as well.
"$WORK/build/bin/python" -m build --quiet --outdir "$WORK/dist" "$WORK/clone"
make_venv "$WORK/from-wheel" "$WORK"/dist/*.whl
make_venv "$WORK/from-git" "git+file://$WORK/clone"

(
    cd "$WORK/clone"
    export KEEPWARM_HOME="$WORK/demo-home"
    readme_command 'python3 -m venv .venv && .venv/bin/pip install -q . && .venv/bin/keepwarm demo'

    cd "$WORK"
    rm -rf clone
    for venv in from-wheel from-git; do
        if "$venv/bin/pip" freeze | grep -E '^(anthropic|boto3|google-genai|openai)=='; then
            fail "installing keepwarm brought in a provider's SDK"
        fi
        loopback_only "$venv/bin/keepwarm" demo >/dev/null
        # The ledger's migrations and the prices are data files, which a wheel could leave out.
        loopback_only "$venv/bin/keepwarm" report --json >/dev/null
        echo "$venv: the demo runs"
    done
)

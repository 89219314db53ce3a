# Apart from the other tests, because these packages can send traces to their makers.
make_venv "$WORK/frameworks" -e '.[test-frameworks]'
loopback_only "$WORK/frameworks/bin/pytest" -q tests/clients/test_frameworks.py

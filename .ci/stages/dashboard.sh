# Apart from the other tests, because a browser can call its maker.
source .ci/services/chromium.sh
make_venv "$WORK/dashboard" -e '.[test]'
loopback_only "$WORK/dashboard/bin/pytest" -q tests/dashboard/test_browser.py

# Apart from the other tests, because a browser can call its maker.
source .ci/services/chromium.sh
dev_venv
loopback_only "$DEV/bin/pytest" -q -n 0 tests/dashboard/test_browser.py

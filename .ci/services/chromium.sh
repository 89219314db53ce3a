# Debian's Chromium, which the dashboard's tests start themselves. Exports TEST_CHROMIUM.
need_program chromium chromium
TEST_CHROMIUM="$(command -v chromium)"
export TEST_CHROMIUM

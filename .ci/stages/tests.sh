# The README's test command, with every service running.
for service in .ci/services/*.sh; do
    source "$service"
done

# The frameworks and dashboard stages run the files that are left out here.
PYTEST_ADDOPTS='--ignore=tests/clients/test_frameworks.py --ignore=tests/dashboard/test_browser.py' \
    readme_command 'python3 -m venv .venv && .venv/bin/pip install -q -e ".[test]" && .venv/bin/pytest'

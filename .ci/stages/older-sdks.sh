# The SDKs that are built on httpx, where the current ones use httpx2.
venv_over_dev "$WORK/older"
for sdks in 'anthropic==0.125.0 openai==2.54.0' 'anthropic==0.60.0 openai==1.109.1'; do
    echo "$sdks"
    "$WORK/older/bin/pip" install -q --no-compile $sdks
    "$WORK/older/bin/python" -m pytest -q -n 0 tests/clients/test_older_sdks.py
done

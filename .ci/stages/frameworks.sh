# Apart from the other tests, because these packages can send traces to their makers.
litellm_proxy() { make_venv "$2" "litellm[proxy]==$1"; }

venv_over_dev "$WORK/frameworks"
"$WORK/frameworks/bin/pip" install -q --no-compile -e '.[test-frameworks]'
# LiteLLM's proxy pins versions that the SDKs under test do not allow, so it is installed apart.
cached litellm-proxy-1.108.22 litellm_proxy 1.108.22
export TEST_LITELLM="$CACHE/litellm-proxy-1.108.22/bin/litellm"
loopback_only "$WORK/frameworks/bin/python" -m pytest -q -n 0 tests/clients/test_frameworks.py
# aiobotocore needs an older botocore than the tests above.
"$WORK/frameworks/bin/pip" install -q --no-compile 'aiobotocore~=3.11.0' 'boto3==1.44.23'
loopback_only "$WORK/frameworks/bin/python" -m pytest -q -n 0 tests/clients/test_aiobotocore.py

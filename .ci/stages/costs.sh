make_venv "$WORK/costs" -e .
"$WORK/costs/bin/python" -m benchmarks.costs --no-peers --check

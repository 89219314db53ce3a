if [[ ! -d "$DATA" ]]; then
    echo "left out: it needs the optional test data"
    return
fi
dev_venv
"$DEV/bin/python" -m benchmarks.costs --check

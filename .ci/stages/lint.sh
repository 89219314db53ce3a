# The SDKs are installed too, because the source is checked against their types.
make_venv "$WORK/lint" -e '.[all,lint,test]'
"$WORK/lint/bin/ruff" check .
"$WORK/lint/bin/ruff" format --check .
"$WORK/lint/bin/mypy" --strict src
"$WORK/lint/bin/lint-imports"

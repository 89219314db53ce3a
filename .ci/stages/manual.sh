# The manual builds as a site. A broken link or anchor, or a page outside the navigation, fails it.
venv_over_dev "$WORK/manual"
"$WORK/manual/bin/pip" install -q --no-compile -e '.[docs]'
loopback_only "$WORK/manual/bin/python" -m sphinx --quiet --fail-on-warning --nitpicky \
    -c docs . "$WORK/site"
if grep -rE '<(script|link|img)[^>]* (src|href)="(https?:)?//' --include='*.html' "$WORK/site"; then
    fail "the site loads a file from another host"
fi

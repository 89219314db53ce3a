"""The manual as a site: `sphinx-build -c docs . build/site`, from the repository's root.

The pages are plain Markdown, so the navigation is added here. A page that it lacks is a warning.
"""

from pathlib import Path

PARTS = {
    "Start": "install quickstart caching adopt",
    "Connect": "sdks frameworks proxy coding-agents engine",
    "Use": "bill misses saving stabilize keep-alive trims budgets check replay agent",
    "Operate": "deployment replicas security telemetry upgrading troubleshooting ../CHANGELOG",
    "Reference": """
        api commands settings requests planner diagnosis providers simulator records storage""",
    "Evidence": "costs levers performance unverified",
    "Contribute": "source-map development",
}

project = html_title = "keepwarm"
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md"]
myst_heading_anchors = 4
html_theme = "furo"  # it loads no script, style or font from another host
html_show_copyright = html_copy_source = html_use_index = False


def add_navigation(app, name, source):
    if name == "README":
        source[0] = "---\norphan: true\n---\n" + source[0]
    elif name == root_doc:
        for part, pages in PARTS.items():
            listed = "\n".join(pages.split())
            source[0] += f"\n```{{toctree}}\n:caption: {part}\n:hidden:\n\n{listed}\n```\n"


def add_front_door(app, error):
    redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
    Path(app.outdir, "index.html").write_text(redirect, encoding="utf-8")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_front_door)

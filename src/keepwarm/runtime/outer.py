"""The `keepwarm run` that this process is inside, if any. Its calls must not be counted twice."""

import json
import os
from collections.abc import Mapping

OUTER = "_KEEPWARM_RUN"  # KEEPWARM_* is kept for settings


def outer_addresses(environ: Mapping[str, str]) -> dict[str, str]:
    """Each of its proxy's addresses, and the upstream that it stands for."""
    try:
        return {proxy: str(url) for proxy, url in json.loads(environ.get(OUTER, "{}")).items()}
    except (ValueError, AttributeError):
        return {}


def is_relayed(url: str) -> bool:
    return OUTER in os.environ and url.startswith(tuple(outer_addresses(os.environ)))

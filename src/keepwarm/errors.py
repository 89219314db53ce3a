"""The errors that keepwarm raises on purpose, and the advice to give when an extra is missing."""

import shlex
import sys


class KeepwarmError(Exception):
    """The base of keepwarm's errors. The message is complete, and can be shown as it is."""


class ConfigError(KeepwarmError, ValueError):
    """A setting is unknown, or has a value that is not allowed."""


class ConversationError(KeepwarmError, ValueError):
    """A prompt or conversation was given something that it cannot use. Nothing has changed."""


class BudgetExceeded(KeepwarmError):
    """A budget has no room for this call, so the call was not sent.

    `for_now` is true if calls in progress hold a part of the budget, which they may yet give back.
    """

    setting = ""  # the budget's name, less its unit
    for_now = False  # open calls hold a part of it, which they may yet give back


def install_command(extra: str) -> str:
    """What adds one of keepwarm's extras to this very environment, however that was made.

    It names the extra's own packages, so it does not depend on where keepwarm came from.
    """
    from importlib.metadata import distributions
    from importlib.util import find_spec
    from pathlib import Path

    listed = (line for each in distributions(name="keepwarm") for line in each.requires or ())
    needs = {line.partition(";")[0].strip() for line in listed if f"extra == '{extra}'" in line}
    home = Path(sys.prefix)
    if (home / "pipx_metadata.json").exists():
        command = ["pipx", "inject", home.name]
    elif find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install"]
    else:  # uv leaves pip out of its tools and environments
        command = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*command, *sorted(needs or [f".[{extra}]"])])

"""Where the program made a call: the nearest line of its own code, and the framework in between.

A library often sends from a task or thread whose stack has none of the program's code. So under
`instrument`, each task and thread keeps the site at which it was started: see `everywhere/work.py`.
"""

import asyncio
import os
import sys
from functools import cache
from pathlib import Path
from threading import current_thread
from types import FrameType

Site = tuple[str | None, str | None]  # a line such as "shop/search.py:41", and a framework

NOWHERE: Site = None, None
STARTED_AT = "_keepwarm_site"  # an attribute of a task or a thread

# By the name that each is imported under.
_FRAMEWORKS = {
    "agents": "OpenAI Agents SDK",
    "agno": "Agno",
    "autogen_agentchat": "AutoGen",
    "crewai": "CrewAI",
    "dspy": "DSPy",
    "haystack": "Haystack",
    "instructor": "Instructor",
    "langchain_core": "LangChain",
    "langgraph": "LangGraph",
    "litellm": "LiteLLM",
    "llama_index": "LlamaIndex",
    "pydantic_ai": "pydantic-ai",
    "semantic_kernel": "Semantic Kernel",
    "smolagents": "smolagents",
    "strands": "Strands",
}
_STANDARD_LIBRARY = Path(os.__file__).parent
_MOST_FILES = 10_000  # a notebook has a new one for each cell that it runs

_claimed: set[str] = set()
_files: dict[str, Site] = {}  # each file's path if it is the program's, or else its framework


def claim(frame: FrameType) -> None:
    """The package that sets keepwarm up is the program's own, even where pip has installed it."""
    package = _module_of(frame)[0]
    if package not in _claimed:
        _claimed.add(package)
        _files.clear()


def current_site() -> Site:
    """Of several frameworks, it names the one that the program called."""
    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task(loop)
    started_at: Site | None = getattr(task or current_thread(), STARTED_AT, None)
    # Beyond a task's first frame lies only whatever runs the event loop.
    first = getattr(task.get_coro(), "cr_frame", None) if task and started_at else None
    frame: FrameType | None = sys._getframe(1)
    framework = None
    while frame is not None:
        path, through = _files.get(frame.f_code.co_filename) or _learn(frame)
        if path:
            return f"{path}:{frame.f_lineno}", framework
        framework = through or framework
        frame = None if frame is first else frame.f_back
    line, through = started_at or NOWHERE
    return line, through or framework


def _learn(frame: FrameType) -> Site:
    if len(_files) >= _MOST_FILES:
        _files.clear()
    name = frame.f_code.co_filename
    _files[name] = found = _whose(Path(name), _module_of(frame))
    return found


def _whose(file: Path, module: list[str]) -> Site:
    """The program's files are named as they are imported, which leaves out where it is kept."""
    package = module[0]
    if file.suffix != ".py" or package == "keepwarm":  # also generated code, and pip's launchers
        return NOWHERE
    inside = file.parts[-len(module) - (file.stem == "__init__") :]
    root = Path(*file.parts[: -len(inside)])
    if package not in _claimed and _holds_libraries(root):
        return None, _FRAMEWORKS.get(package)
    home = os.path.expanduser("~")
    if file.is_relative_to(home):  # a program may import from a folder above its user's home
        inside = min(inside, file.relative_to(home).parts, key=len)
    return "/".join(inside), None


def _module_of(frame: FrameType) -> list[str]:
    spec = frame.f_globals.get("__spec__")  # which has the real name of a module run by `-m`
    return str(getattr(spec, "name", None) or frame.f_globals.get("__name__")).split(".")


@cache
def _holds_libraries(folder: Path) -> bool:
    if {"site-packages", "dist-packages"} & {*folder.parts}:
        return True
    try:  # `pip install --target` fills a folder of any name
        return folder.is_relative_to(_STANDARD_LIBRARY) or any(folder.glob("*.dist-info"))
    except OSError:
        return False

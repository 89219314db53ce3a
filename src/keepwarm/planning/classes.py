"""A class of places, packed into one integer: toolset, system prompt, family and variant.

Evidence is kept at three levels. With little of its own, a class follows the same class of other
applications that have its tools, or else the other variants of its family.
"""

_VARIANT_BITS, _FAMILY_BITS, _SYSTEM_BITS = 4, 6, 21
_CODE_BITS = _VARIANT_BITS + _FAMILY_BITS
_SYSTEM_MASK = ((1 << _SYSTEM_BITS) - 1) << _CODE_BITS
_HAS_TOOLS = 1 << (_CODE_BITS + _SYSTEM_BITS)
_FEW = 3


def application(toolset: int, system: int, *, has_tools: bool) -> int:
    """From two 63-bit hashes. The system's bits are never all zero, which stands for any."""
    high = toolset - toolset % (2 * _HAS_TOOLS) + _HAS_TOOLS * has_tools
    return high | ((system & _SYSTEM_MASK) or _SYSTEM_MASK)


def class_of(app: int, family: int, variant: int = 0) -> int:
    return app | family << _VARIANT_BITS | variant


def whole_family(key: int) -> int:
    return key >> _VARIANT_BITS << _VARIANT_BITS


def any_system(key: int) -> int:
    return key & ~_SYSTEM_MASK


def toolset_of(key: int) -> int:
    return any_system(key) >> _CODE_BITS << _CODE_BITS


def kinship(key: int, applications: int) -> float:
    """How many observations the other applications with these tools count for.

    A few are an agent and its sub-agents. Many suggest one program with a prompt for each project
    or customer, though less so if what they have in common is that they have no tools.
    """
    return min(500, (100 if key & _HAS_TOOLS else 3) * (applications - _FEW))

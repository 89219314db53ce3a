"""The costs that keepwarm's is set beside. The simulator reads and bills the requests."""

from msgspec.json import decode
from xxhash import xxh3_64_intdigest as digest

from keepwarm.providers.rules import Control, TokenRates
from keepwarm.simulator.cache import Cache, Charge, Visit
from keepwarm.simulator.prompt import Prompt
from keepwarm.simulator.route import route_for, rules_of
from keepwarm.simulator.wire import FORMATS
from keepwarm.simulator.wire.answer import Request
from keepwarm.tools.replay.play import Outcome, play
from keepwarm.tools.replay.policies import Foresight


def references(traffic):
    """The cost as the program sent it, with fixed markers, and with perfect foresight."""
    cache, fixed, foresights = Cache(), Outcome(), {}
    for request in traffic:
        visit, blocks = read(request, traffic.bytes_per_token)
        charge, rules = with_fixed_markers(cache, visit, blocks), visit.rules
        fixed.add(charge.total, charge.read, charge.units(rules.automatic_read or rules.read))
        if rules not in foresights:
            foresights[rules] = Foresight(rules)
        prefixes = [(position.prefix, position.tokens) for position in visit.positions]
        foresights[rules].add(request.at, prefixes, visit.total)
    least = sum(each.outcome.units for each in foresights.values()) / fixed.tokens
    return play(traffic, None).share, fixed.share, least


def read(request, rate):
    """Its visit to the cache with no markers, and its blocks. `rate` is bytes to a token."""
    route, body = route_for(request.url), decode(request.body)
    model = route.model or body["model"]
    profile, rules = rules_of(route, model)
    prompt = Prompt(rules, TokenRates(prose=rate, tools=rate) if rate else rules.tokens)
    FORMATS[route.dialect].read(Request(route, profile, model, {}, body), prompt)
    scope = digest(f"{profile} {model}".encode())
    positions = prompt.positions(scope, pieces=rules.control is Control.AUTOMATIC)
    for position in positions:
        position.marker = None
    blocks = [block for block in prompt.blocks if block.kind != "setting"]
    return Visit(positions, rules, request.at, 0.0, round(prompt.trailing)), blocks


def with_fixed_markers(cache, visit, blocks):
    """They are on the tools, the opening system text and the last block."""
    control, lifetime, positions = visit.rules.control, visit.rules.lifetimes[0], visit.positions
    if control is Control.NONE or not positions:
        return Charge(visit.total)
    if control not in (Control.MARKERS, Control.BREAKPOINTS):
        return cache.automatic(visit, lifetime)
    # OpenAI marks the last turn unasked, and takes no marker on tools.
    ends = {"last": positions[-1]} if control is Control.MARKERS else {}
    for block, position in zip(blocks, positions, strict=False):
        if {"system", "developer"} & {*block.label.split()}:
            ends["system"] = position
        elif block.label != "tool":
            break
        elif control is Control.MARKERS:
            ends["tools"] = position
    for position in ends.values():
        position.marker = lifetime
    return (
        cache.markers(visit) if control is Control.MARKERS else cache.breakpoints(visit, lifetime)
    )

"""Prints what `keepwarm explain` has found."""

from collections.abc import Sequence
from decimal import Decimal

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from keepwarm.accounting.miss import Cause, Change, Span
from keepwarm.cli.advice_view import show_recommendation
from keepwarm.cli.common import printable
from keepwarm.cli.display import counted, dollars, percent, plain_console
from keepwarm.ledger.misses import Finding, Loss
from keepwarm.misses.loss import total
from keepwarm.misses.problems import Problem, SiteLoss
from keepwarm.misses.templates import Template
from keepwarm.misses.texts import Excerpt
from keepwarm.tools.explain.explanation import Explanation

CAUSES = {
    Cause.EXPIRED: "The cache expired",
    Cause.BELOW_MINIMUM: "Too short to cache",
    Cause.MODEL_CHANGED: "The model changed",
    Cause.TOOLS_CHANGED: "The tools changed",
    Cause.TOOLS_REORDERED: "The tools changed order",
    Cause.SYSTEM_CHANGED: "The system prompt changed",
    Cause.HISTORY_CHANGED: "The history changed",
    Cause.SETTINGS_CHANGED: "A setting changed",
    Cause.BEYOND_LOOKBACK: "The entry was too far back to be found",
    Cause.NOT_MARKED: "Repeated text had no marker",
    Cause.CONCURRENT: "Parallel calls raced",
    Cause.ROUTE_CHANGED: "The key or endpoint changed",
    Cause.PROVIDER: "The provider missed",
    Cause.UNEXPLAINED: "Unexplained",
    Cause.COMPACTION: "The history was compacted",
}
KINDS = {
    Change.CLOCK: "a clock",
    Change.UUID: "an id",
    Change.COUNTER: "a counter",
    Change.REORDERING: "reordering",
    Change.TRIMMING: "trimming",
}
_POLICIES = {"as_sent": "as sent", "keepwarm": "with keepwarm"}
_INDENT = 3
_PLACES = 3  # further places where a text changed; with more, it is another text
_SITES = 5
_SUSPECTS = 10


def show(result: Explanation, limit: int) -> None:
    page = _Page()
    if result.source == "request":
        page.suspects(result)
    elif not result.calls:
        page.say("No recorded call matches. Make calls with keepwarm, or give a file of requests.")
    else:
        page.headline(result)
    for rank, problem in enumerate(result.problems[:limit], 1):
        page.problem(rank, problem, result)
    if rest := result.problems[limit:]:
        page.say(f"\n{len(rest):,} more, which --limit shows: {_by_cause(rest)}.")
    if result.compaction:
        page.compaction(result.compaction)
    for template in result.templates[:limit]:
        page.template(template)
    if result.difference:
        page.say(f"\nThey first differ at {_spot(result.difference)}:")
        page.diff(result.difference)
    closing = [*map(finding_line, result.findings), *result.notes]
    if closing:
        page.say("")
    for line in closing:
        page.say(line)
    show_recommendation(result.recommendation)


class _Page:
    def __init__(self) -> None:
        self._console = plain_console()

    def say(self, text: str, style: str = "", indent: int = 0) -> None:
        if text.startswith("\n"):
            self._console.print()
        for line in Text(printable(text.removeprefix("\n"))).wrap(
            self._console, self._console.width - indent
        ):
            self._console.print(" " * indent + line.plain.rstrip(), style=style)

    def headline(self, result: Explanation) -> None:
        missed = sum(problem.calls for problem in result.problems)
        lost = f", which lost {_priced(result.problems)}" * (result.lost_usd is not None)
        misses = f"{counted(missed, 'miss', 'misses')}{lost}" if missed else "no misses"
        self.say(f"{counted(result.calls, 'call')}: {misses}.", "bold")
        if result.unexplained_share:
            self.say(f"{percent(result.unexplained_share)} of that is unexplained.")
        if result.simulated:
            on = f" on {', '.join(result.models)}" if result.models else ""
            self.say(f"Simulated{on}. This is not a bill.")
        for name, cost in result.costs.items():
            self.say(
                f"Input {_POLICIES[name]:<14} {dollars(cost.input_usd):>9}"
                f"{percent(cost.share):>8} of uncached, hit rate {percent(cost.hit_rate)}",
                indent=_INDENT,
            )

    def problem(self, rank: int, problem: Problem, result: Explanation) -> None:
        price = "" if problem.lost_usd is None else f"{dollars(problem.lost_usd)}  "
        several = len({each.agent for each in result.problems}) > 1
        whose = f", in {problem.agent}" if problem.agent and several else ""
        self.say(f"\n{rank}. {price}{title(problem)}{whose}", "bold")
        unpriced = f" ({problem.unpriced:,} unpriced)" if problem.unpriced else ""
        size = f"{counted(problem.calls, 'call')}{unpriced}, {problem.lost_tokens:,} tokens."
        self.say(f"{size} See {problem.example}{_detail(problem)}", indent=_INDENT)
        self.sites(problem.sites)
        if problem.excerpt:
            self.diff(problem.excerpt)
        else:
            self.also(problem.spans[1:])
        self.say(f"Fix: {problem.fix}", "cyan", _INDENT)
        remedies = {site.framework: site.remedy for site in problem.sites if site.remedy}
        for framework, remedy in remedies.items():
            self.say(f"In {framework}: {remedy}", "cyan", _INDENT)
        if problem.saves_usd:
            saving = f"Estimated saving: {dollars(problem.saves_usd)}, net of what the fix costs."
            overlap = " The recommendation below would save the same dollars another way."
            self.say(saving + overlap * bool(result.recommendation.steps), indent=_INDENT)

    def sites(self, sites: tuple[SiteLoss, ...]) -> None:
        for each in sites[:_SITES]:
            through = f", through {each.framework}" if each.framework else ""
            lost = "" if each.lost_usd is None else f", {dollars(each.lost_usd)}"
            self.say(
                f"At {each.site}{through}: {counted(each.calls, 'call')}{lost}.", indent=_INDENT
            )
        if rest := sites[_SITES:]:
            self.say(f"At {counted(len(rest), 'more site')}, which --json lists.", indent=_INDENT)

    def compaction(self, problems: list[Problem]) -> None:
        times = counted(sum(each.calls for each in problems), "compaction")
        is_priced = any(each.lost_usd is not None for each in problems)
        cost = f", whose new history cost {_priced(problems)} to write" * is_priced
        self.say(f"\nNot counted as lost: {times}{cost}. That is a choice, and no fault.")

    def diff(self, excerpt: Excerpt) -> None:
        self._lines(excerpt)
        self.also(excerpt.others)

    def also(self, places: Sequence[Excerpt | Span]) -> None:
        """Unrelated texts differ everywhere. Of many places, only clocks and ids can be fixed."""
        shown = places
        if len(places) > _PLACES:
            shown = [at for at in places if at.kind in (Change.CLOCK, Change.UUID)][:_PLACES]
        for at in shown:
            if isinstance(at, Excerpt) and (at.old or at.new):
                self.say(f"Also at {_other(at)}:", indent=_INDENT)
                self._lines(at)
            else:
                self.say(f"Also at {_other(at)}.", indent=_INDENT)
        if len(shown) < len(places):
            self.say("It differs in other places too, which --json lists.", indent=_INDENT)

    def _lines(self, excerpt: Excerpt) -> None:
        room = max(self._console.width - _INDENT - 2, 20)
        lead = printable(excerpt.lead)
        while cell_len(lead) > room // 2:
            lead = "…" + lead[2:]
        for sign, text, colour in (("-", excerpt.old, "red"), ("+", excerpt.new, "green")):
            rest, left = printable(text), room - cell_len(lead)
            rest = rest if cell_len(rest) <= left else set_cell_size(rest, left - 1) + "…"
            line = Text.assemble((" " * _INDENT + sign + " ", colour), lead, (rest, colour))
            self._console.print(line, soft_wrap=True)

    def template(self, it: Template) -> None:
        def worth(share: float) -> str:
            usd = "" if it.input_usd is None else f" ({dollars(it.input_usd * Decimal(share))})"
            return percent(share) + usd

        which = "one template:" if it.variants == 1 else f"{it.variants:,} templates, such as"
        self.say(f'\n{it.calls:,} calls fill in {which} "{it.opening}…"', "bold")
        self.say(
            f"They average {it.mean_tokens:,} tokens, and share only the first "
            f"{it.prefix_tokens:,}. The variable text begins at {_spot(it.excerpt)}:",
            indent=_INDENT,
        )
        self.diff(it.excerpt)
        lines = [f"Wherever it stands, about {it.fixed_tokens:,} tokens are fixed text."]
        if it.fixed_tokens >= it.minimum:
            lines.append(
                "Fix: Put the fixed text first, in a block of its own, and what varies after it. "
                f"That saves about {worth(it.gathering_saves)} of their input."
            )
        else:
            lines.append(
                f"Gathering it at the top gains nothing here: {it.model} caches nothing under "
                f"{it.minimum:,} tokens. A model that caches a prefix this short would save "
                f"{percent(max(it.gathering_saves, 0))} of the input."
            )
            if it.growing_saves > 0:
                lines.append(
                    f"Fix: Gather it in a first block, and grow that past {it.minimum:,} tokens "
                    "with text that every call can use, such as examples. The longer prompt would "
                    f"cost about {worth(it.growing_saves)} less. The rest differs on each call: "
                    "to pay less for it, send less, or use a batch API."
                )
        if it.markers_add is not None and it.markers_add > 0:
            lines.append(
                "Do not mark these prompts as they are: markers on the system prompt and last "
                f"message would add {worth(it.markers_add)}, for writes that are seldom read."
            )
        for line in lines:
            self.say(line, "cyan" if line.startswith("Fix") else "", _INDENT)

    def suspects(self, result: Explanation) -> None:
        if not result.suspects:
            self.say("Nothing in the cached part looks like a clock, an id or a counter.", "bold")
        else:
            self.say("This looks volatile, inside the cached part:", "bold")
        for each in result.suspects[:_SUSPECTS]:
            self.say(
                f"\n{each.path}, character {each.offset:,}: {KINDS[each.kind]}, with about "
                f"{each.tokens_after:,} tokens after it"
            )
            self.say(each.text, "yellow", _INDENT)
        if more := result.suspects[_SUSPECTS:]:
            self.say(f"\n{len(more):,} more, which --json lists.")
        if result.suspects:
            self.say(
                "\nFix: If it differs between calls, move it to the newest message. "
                "stabilize = true does that for lines of the system prompt.",
                "cyan",
            )
        self.say("To see what does change, give the next request too.")


def title(problem: Problem | Loss) -> str:
    words = CAUSES[problem.cause]
    if place := problem.place:  # a path, or an event that an agent's log names in words
        words += f" ({printable(place)})" if " " in place else f" in {printable(place)}"
    if problem.kind in KINDS and problem.cause is not Cause.TOOLS_REORDERED:
        words += f" ({KINDS[problem.kind]})"
    return words


def _priced(problems: list[Problem]) -> str:
    """A subscription does not pay by the token, so an agent's log gives no bill."""
    imported = [each.agent is not None for each in problems]
    basis = " at API prices" if all(imported) else ", with imported calls at API prices"
    return dollars(total(each.lost_usd for each in problems)) + basis * any(imported)


def _by_cause(problems: list[Problem]) -> str:
    causes = dict.fromkeys(each.cause for each in problems)
    return ", ".join(
        f"{cause} {dollars(total(each.lost_usd for each in problems if each.cause is cause))}"
        for cause in causes
    )


def _other(at: Excerpt | Span) -> str:
    return _spot(at) + (f" ({KINDS[at.kind]})" if at.kind in KINDS else "")


def _spot(at: Excerpt | Problem | Span) -> str:
    return f"{at.path}" + ("" if at.offset is None else f", character {at.offset:,}")


def _detail(problem: Problem) -> str:
    excerpt = problem.excerpt
    if excerpt and excerpt.shape == "moved":
        return f": {excerpt.path} moved to {excerpt.moved_to}."
    if excerpt and excerpt.shape != "edited":
        return f": a block was {excerpt.shape} at {excerpt.path}."
    if problem.cause is Cause.EXPIRED and problem.gap:
        return f", after a pause of {problem.gap / 60:,.1f} minutes."
    if problem.agent:
        return "."  # a log has no prompt to point into
    if problem.opening and not excerpt and not problem.place:
        return f', which begins "{problem.opening}…"'
    return f", at {_spot(excerpt or problem)}." if excerpt or problem.path else "."


def finding_line(finding: Finding) -> str:
    tokens, calls = f"{finding.tokens:,} tokens", counted(finding.count, "call")
    if finding.what == "unread_writes":
        paid = f" Their premium, {dollars(finding.usd)}, overlaps with any misses."
        unread = f"{counted(finding.count, 'write')} ({tokens}) expired unread."
        return unread + (paid if finding.usd else "")
    if finding.what == "shorter_lifetime":
        return (
            f"{calls} wrote {tokens} for a shorter lifetime than was asked for. A gateway may drop "
            "the lifetime; `keepwarm probe` tests that."
        )
    return (
        f"{calls} sent about {tokens} in a part that this provider never caches, such as "
        "`instructions`. Send that text as the first message."
    )

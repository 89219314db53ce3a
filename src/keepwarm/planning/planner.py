"""Decides how each request is sent, and learns from what the provider accepts and bills.

The estimator and the search give the learned plan. It competes with fixed markers and with the
caller's own request, each priced in its own `World`. The learned plan leads unless another has
lately been clearly cheaper. The leader's request is sent only if the balance can bear its risk.
"""

from collections import defaultdict
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from msgspec import Struct
from msgspec.structs import replace

from keepwarm.bounded import Bounded
from keepwarm.cache.bill import Entry
from keepwarm.cache.layout import Layout, Marking
from keepwarm.cache.tree import Node, Tree, World, keep, live
from keepwarm.planning import search
from keepwarm.planning.balance import ALLOWANCE, Balance, Balances
from keepwarm.planning.decisions import (
    Accepted,
    Billed,
    Decision,
    Option,
    Question,
    StandDown,
    forgone,
    is_alike,
    risk_of,
)
from keepwarm.planning.estimator import EARLY, Cell, Contexts, LifeTable
from keepwarm.planning.pings import Schedule, Series
from keepwarm.planning.places import PREFIX_KINDS, Caller, Visit, survey, usual_contexts
from keepwarm.planning.search import Prospect

SCORES_KEPT = 0.99  # at each call, so that "lately" is about the last hundred
SWITCH_MARGIN = 6  # prompts by which a rival must be cheaper, as one unlucky call proves nothing
READS_KEPT = 0.98  # the same for expected reads, so that a failed cache is tried again
READS_ASSUMED = 3  # good ones, before any is seen: one eviction says little
MEAN_STEP = 0.2  # how far one call moves each of an application's running means
RARELY = 0.1  # below this, `Application.resumes` means one conversation at a time
SHORT_BILLED_FOR = 3600  # seconds before a longer lifetime that was ignored is asked for again
MAX_APPLICATIONS = 4096

S = TypeVar("S", bound=Struct)


class Application(Struct, array_like=True):
    scores: dict[World, float] = {}  # what each rival has lately cost
    length: float = 0  # of its usual prompt
    scale: float = 0  # real tokens for each estimated one, once a bill has shown it
    reads_expected: float = 0
    reads_found: float = 0
    began: float = 0  # with its first call
    at: float = 0  # of its last call
    resumes: float = 0  # how often it returns to an earlier prompt, when it changes prompts

    @property
    def leader(self) -> World:
        best = min(self.scores, key=self.scores.__getitem__, default=World.LEARNED)
        lead = self.scores.get(World.LEARNED, 0) - self.scores.get(best, 0)
        return best if lead > SWITCH_MARGIN * self.length else World.LEARNED

    @property
    def reliability(self) -> float:
        return (self.reads_found + READS_ASSUMED) / (self.reads_expected + READS_ASSUMED)

    def score(self, costs: dict[World, float], kept: float = 1) -> None:
        scores = self.scores
        self.scores = scores | {
            world: scores.get(world, 0) * kept + costs[world] for world in costs
        }


class Lifetimes(Struct, array_like=True):
    """Where one cache's bills have departed from its documented lifetimes."""

    lasts: int = 0  # seconds for which it seems to keep what it caches for free
    short_until: float = 0  # it ignores a request for a longer lifetime


class Saved(Struct):
    nodes: dict[int, Node] = {}
    rows: dict[int, list[Cell]] = {}
    applications: dict[int, Application] = {}
    balances: dict[World, dict[int, Balance]] = {}
    lifetimes: dict[int, Lifetimes] = {}


class Planner:
    def __init__(self, saved: Saved | None = None) -> None:
        saved = saved or Saved()
        self.tree = Tree(saved.nodes)
        self._table = LifeTable(self.tree.nodes, saved.rows)
        self._applications = Bounded(MAX_APPLICATIONS, saved.applications)
        self._lifetimes = Bounded(MAX_APPLICATIONS, saved.lifetimes)  # by cache
        self.balances = {
            world: Balances(2 * MAX_APPLICATIONS, saved.balances.get(world, {}))
            for world in (World.REAL, World.PROJECTED)
        }
        self.in_flight: WeakSet[Decision] = WeakSet()  # this worker's, that have a risk
        # The pings of worlds in which none is really sent.
        self._imagined: defaultdict[World, Schedule[Series]] = defaultdict(Schedule)
        self._cap_used: Bounded[int, float] = Bounded(2)  # by projected pings, on each day
        # By cache: what this worker's projected pings have cost, for its next record to carry.
        self.unrecorded_pings: Bounded[int, float] = Bounded(MAX_APPLICATIONS)
        self.projected_pings = 0

    def save(self) -> Saved:
        """Later lessons add no visit, wait or cost to the result."""
        balances = {world: _copies(each.by_name) for world, each in self.balances.items()}
        tables = self.tree.nodes.copy(), self._table.rows.saved(), _copies(self._applications)
        return Saved(*tables, balances, _copies(self._lifetimes))

    def rename(self, old: Caller, new: Caller) -> None:
        """Give one caller's stored evidence to another."""
        rows = self._table.rows
        for kind in PREFIX_KINDS:
            for was, now in zip(usual_contexts(old, kind), usual_contexts(new, kind), strict=True):
                if was in rows and now not in rows:
                    rows.put(now, rows.pop(was))

    # Deciding

    def measure(self, layout: Layout, caller: Caller, *, is_whole: bool = True) -> Layout:
        """The layout with what bills have shown of its lengths, and of its cache's lifetime."""
        branch: dict[int, Node] = self.tree.branch(layout) if is_whole else {}
        counts = {index: node.tokens for index, node in branch.items() if node.tokens}
        layout = layout.counted(counts, self.application(caller).scale or 1)
        usual, *others = layout.rules.lifetimes
        # Where markers are optional, this lifetime is the paid one, of which nothing was learned.
        if usual.write == 1 and (lasts := self.lifetimes(layout.cache).lasts) > usual.seconds:
            longer = (each for each in others if each.seconds > lasts or each.write > 1)
            layout.rules = replace(layout.rules, lifetimes=(replace(usual, seconds=lasts), *longer))
        return layout

    def held(self, layout: Layout, world: World, now: float) -> dict[int, Entry]:
        self.advance(now)
        return live(self.tree.branch(layout).entries[world], now)

    def decide(self, question: Question) -> Decision:
        """Follow it with `commit`, for the request that really goes."""
        self.advance(now := question.at)
        layout, limits, caller = question.layout, question.limits, question.caller
        if self.lifetimes(layout.cache).short_until > now:
            limits = replace(limits, lifetimes=limits.lifetimes[:1])
        visits = dict(enumerate(Visit(each, False) for each in question.unseen or ()))
        later: dict[int, Contexts] = {}
        if question.unseen is None:
            horizon = search.horizon_of(layout, limits)
            visits, later = survey(layout, self.tree, caller, now, horizon, limits.hinted)
        own = self._option(question, World.OWN, question.own, question.own.theirs)
        decision = Decision(question, list(visits.values()), {World.OWN: own}, own)
        decision.is_alone = self.application(caller).resumes < RARELY
        ours = World.PROJECTED if question.projects else World.REAL
        if question.given is None:
            refusal = self._choose(decision, ours, limits, visits, later)
        else:
            decision.wanted = self._option(question, ours, layout, question.given)
            refusal = self._refusal(decision, ours, decision.wanted)
        if question.projects:
            decision.options[ours] = (
                self._again(question, ours, own) if refusal else decision.wanted
            )
            real = self._again(question, World.REAL, decision.wanted)
            refusal = self._refusal(decision, World.REAL, real) if question.is_on else None
        decision.stood_down = refusal
        return decision

    def _choose(
        self,
        decision: Decision,
        ours: World,
        limits: search.Limits,
        visits: dict[int, Visit],
        later: dict[int, Contexts],
    ) -> StandDown | None:
        """Plan each rival in its own world, and have the leader's plan be the wanted one."""
        question, options = decision.question, decision.options
        layout, now, application = question.layout, question.at, self.application(question.caller)
        odds = partial(self._table.odds, now=now, known={})
        prospects = {
            at: Prospect(
                odds(visits[at].contexts), odds(then), layout, limits, application.reliability
            )
            for at, then in later.items()
        }
        leader = World.LEARNED if question.is_bet else application.leader
        for world in World.LEARNED, World.FIXED:
            # The leader plans for the cache that its requests will meet.
            held = self.held(layout, ours if world is leader else world, now)
            if world is World.LEARNED:
                marking, pings = search.cheapest(layout, held, limits, prospects)
            else:
                marking, pings = search.fixed(layout, held, limits), None
            # Rivals often agree, as they all do on an automatic cache.
            plan = layout, marking, pings
            same = (it for it in options.values() if (it.layout, it.marking, it.pings) == plan)
            if (option := next(same, None)) is None:
                options[world] = self._option(question, world, *plan)
            else:
                options[world] = self._again(question, world, option)
        decision.wanted = self._again(question, ours, options[leader])
        if (refusal := self._refusal(decision, ours, decision.wanted)) and leader is World.LEARNED:
            # This puts less at risk: the shortest lifetime, and the provider's own breakpoint.
            explicit = bool(limits.explicit)
            limits = replace(limits, lifetimes=limits.lifetimes[:1], explicit=explicit, ping_for=0)
            marking, _ = search.cheapest(layout, self.held(layout, ours, now), limits, prospects)
            cautious = self._option(question, ours, layout, marking)
            if marking != layout.theirs and not self._refusal(decision, ours, cautious):
                decision.wanted, refusal = cautious, None
        return refusal

    def commit(self, decision: Decision, layout: Layout, marking: Marking) -> None:
        """Note what really goes. Its risk is held against the balance until it is billed."""
        question, wanted = decision.question, decision.wanted
        if not (question.is_on and layout is wanted.layout and marking == wanted.marking):
            real = self._option(question, World.REAL, layout, marking)
        else:
            real = self._again(question, World.REAL, wanted) if question.projects else wanted
        decision.options[World.REAL] = real
        own = decision.options[World.OWN]
        at_risk = risk_of(real, own) + sum(cost for _, cost in forgone(real, own))
        decision.risk = 0 if question.is_bet else at_risk
        if decision.risk:
            self.in_flight.add(decision)
        if question.unseen is None and (branch := self.tree.branch(layout)):
            decision.shared, node = next(reversed(branch.items()))
            decision.shared_at, decision.extends = max(node.at, node.shadowed_at), node.is_end

    def project_again(self, decision: Decision) -> None:
        """It would have been held for the calls ahead of it, if they wrote enough to wait for."""
        unheld = decision.options[World.PROJECTED]
        held = self._again(decision.question, World.PROJECTED, unheld)
        if unheld.is_worth_a_wait(held.bill.read):
            decision.options[World.PROJECTED] = held

    def room(self, caller: Caller, tokens: int, now: float, world: World = World.REAL) -> float:
        """How much more may be put at risk."""
        staked = self.in_flight if world is World.REAL else ()
        risks = [(each.question.caller, each.risk) for each in staked]
        return self.balances[world].room(caller, tokens, now, risks)

    def application(self, caller: Caller) -> Application:
        return self._applications.get(caller.application) or Application()

    def lifetimes(self, cache: int) -> Lifetimes:
        return self._lifetimes.get(cache) or Lifetimes()

    def _option(
        self,
        question: Question,
        world: World,
        layout: Layout,
        marking: Marking,
        pings: search.Pings | None = None,
    ) -> Option:
        return Option.of(
            layout, marking, self._entries(question, world, layout), question.at, pings
        )

    def _again(self, question: Question, world: World, option: Option) -> Option:
        """The same request, priced against the entries of another world."""
        written = self._entries(question, world, option.layout)
        if written == option.written:
            return option
        return Option.of(option.layout, option.marking, written, question.at, option.pings)

    def _entries(self, question: Question, world: World, layout: Layout) -> dict[int, Entry]:
        return self.tree.branch(layout).entries[world] if question.unseen is None else {}

    def _refusal(self, decision: Decision, world: World, ours: Option) -> StandDown | None:
        question, own = decision.question, decision.options[World.OWN]
        caller, tokens = question.caller, own.layout.total
        application = self.application(caller)
        if question.is_bet:
            return None
        is_unread = application.reliability < 1 / 2
        if question.given is None and application.leader is World.OWN:
            if is_alike(decision.options[World.LEARNED], own):
                return None
            return StandDown.UNREAD if is_unread else StandDown.LOSSES
        if ours.layout is own.layout and ours.marking == own.marking:
            return StandDown.UNREAD if is_unread and not own.bill.kept else None
        # A write is of no use unless the balance can also bear the calls that are to read it.
        need = risk_of(ours, own) + 2 * max(0, ours.cost - own.cost)
        need += (lost := sum(cost for _, cost in forgone(ours, own)))
        need += decision.debt(ours)[1] if question.debt else 0
        # Until some waits have run their course, only savings pay for taking an entry away.
        if lost > ALLOWANCE * tokens and question.at - (application.began or question.at) < EARLY:
            need += self.balances[world].stake(caller, tokens)
        if not need or need <= self.room(caller, tokens, question.at, world):
            return None
        if is_unread:
            return StandDown.UNREAD
        return StandDown.LOSSES if self.balances[world].has_lost(caller) else StandDown.RISK

    # Learning

    def learn_accepted(self, lesson: Accepted, *, is_mine: bool) -> None:
        self.advance(at := lesson.at)
        name = lesson.caller.application
        if lesson.visits:
            self._follow(self._applications.put(name, self.application(lesson.caller)), lesson)
        prefixes = [visit.prefix for visit in lesson.visits]
        prefixes += [prefix for entries in lesson.entries.values() for prefix, _ in entries]
        # Each is touched once, in the order of its last mention.
        once = reversed(dict.fromkeys(reversed([*prefixes, *lesson.shadowed])))
        nodes = {prefix: self.tree.touch(prefix, name, at) for prefix in once}
        for visit in lesson.visits:
            node = nodes[visit.prefix]
            node.visits = 1 if visit.is_afresh else node.visits + 1
            node.is_end, node.is_fork = visit.is_end, node.is_fork or visit.is_fork
            self._table.visit(visit.prefix, node, at, visit.contexts)
        for world, entries in lesson.entries.items():
            for prefix, entry in entries:
                keep(nodes[prefix], world, entry)
        for prefix in lesson.shadowed:
            nodes[prefix].shadowed_at = at
        for node in self.tree.evict():
            self._table.forget(node, at)
        for world, losses in lesson.forgone.items():
            self.balances[world].forgo(lesson.caller, at, losses)
        for world, balances in self.balances.items():
            if world in lesson.debts or balances.owes(lesson.caller):
                debt = lesson.debts.get(world, (0, 0))
                balances.owe(lesson.caller, lesson.conversation, at, *debt)
        for schedule in self._imagined.values() if lesson.conversation else ():
            schedule.overtake(at, lesson.names)
        for world, series in lesson.pings.items() if lesson.conversation else ():
            self._imagined[world].add(replace(series, is_mine=is_mine))

    def _follow(self, application: Application, lesson: Accepted) -> None:
        seen = (self.tree.nodes.get(each.prefix) for each in lesson.visits if not each.is_afresh)
        *_, shared = None, *(node for node in seen if node and node.visits)
        resumes = shared is not None and shared.at < application.at
        if resumes or not (shared and shared.is_end):
            application.resumes += (resumes - application.resumes) * MEAN_STEP
        application.began = application.began or lesson.at
        application.at, usual = lesson.at, application.length or lesson.tokens
        application.length = usual + (lesson.tokens - usual) * MEAN_STEP
        application.score(lesson.costs, SCORES_KEPT)

    def learn_billed(self, lesson: Billed) -> None:
        caller, nodes = lesson.caller, self.tree.nodes
        application = self._applications.put(caller.application, self.application(caller))
        for world, (own, paid) in lesson.costs.items():
            self.balances[world].book(caller, lesson.at, own, paid, lesson.tokens)
        for prefix, tokens in lesson.counts:
            if prefix in nodes:
                nodes[prefix].tokens = tokens
        if lesson.scale:
            scale = application.scale or lesson.scale
            application.scale = scale + MEAN_STEP * (lesson.scale - scale)
        expected, found = (0, 0.0) if lesson.read is None else (1, lesson.read)
        application.reads_expected = application.reads_expected * READS_KEPT + expected
        application.reads_found = application.reads_found * READS_KEPT + found
        if lesson.lasts or lesson.shortened:
            lifetimes = self._lifetimes.put(caller.cache, self.lifetimes(caller.cache))
            lifetimes.lasts = lesson.lasts or lifetimes.lasts
            for prefix, entry in lesson.shortened:
                lifetimes.short_until = lesson.at + SHORT_BILLED_FOR
                keep(self.tree.touch(prefix, caller.application, lesson.at), World.REAL, entry)

    def advance(self, now: float) -> None:
        """Nothing keeps time here, so each event catches up on waits and imagined pings."""
        self._table.advance(now)
        for world, schedule in self._imagined.items():
            while (series := schedule.first()) is not None and series.due < now:
                if self._imagine_ping(world, series):
                    schedule.sent(series, series.due)
                else:
                    schedule.drop(series)

    def _imagine_ping(self, world: World, series: Series) -> bool:
        """False if the daily cap or the balance would have stopped it."""
        caller, at, day = series.caller, series.due, int(series.due // 86_400)
        if world is World.LEARNED:
            self.application(caller).score({world: series.cost})
        else:
            used = self._cap_used.get(day, 0) + series.share_of_cap
            if used > 1 or series.cost > self.room(caller, 0, at, world):
                return False
            self._cap_used.put(day, used)
            self.balances[world].book(caller, at, 0, series.cost, 0)
            if series.is_mine:
                self.projected_pings += 1
                unrecorded = self.unrecorded_pings.get(caller.cache, 0)
                self.unrecorded_pings.put(caller.cache, unrecorded + series.cost)
        for prefix in series.prefixes:
            self.tree.renew(prefix, world, at)
        return True


def _copies(table: dict[int, S]) -> dict[int, S]:
    return {name: replace(each) for name, each in table.items()}

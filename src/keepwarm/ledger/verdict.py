"""Judges how far an estimated saving can be trusted.

keepwarm's model of the cache also predicts each request that really went out, and the provider's
usage checks that prediction. Each LLM is judged apart, since one's cache says nothing of another's.
"""

from collections.abc import Sequence
from enum import StrEnum
from math import isqrt
from typing import NamedTuple

# If this many calls show no surprise, fewer than one call in ten has one, at 95% confidence.
ENOUGH_CALLS = 30


class Verdict(StrEnum):
    SAVES = "saves"
    COSTS_MORE = "costs more"
    NO_DIFFERENCE = "no difference"
    UNTESTED = "untested"  # it rests on the provider's documented rules
    CANNOT_TELL = "cannot tell yet"


class Evidence(NamedTuple):
    """The calls to one model that have a projection. Amounts are whole femtodollars."""

    calls: int
    saving: int
    claimed_caching: int  # what the baseline or the projection puts down to caching
    checked_calls: int  # on which some caching was expected
    checked_caching: int  # how much
    error: int

    @property
    def widened_error(self) -> int:
        """In a rollout a share of the caching is checked, and the rest is taken to be as wrong."""
        claimed, checked = self.claimed_caching, self.checked_caching
        if not 0 < checked < claimed:
            return self.error
        unchecked = self.error * (claimed - checked) // checked
        # A sample can be lucky, so allow about two standard errors.
        return self.error + unchecked + 2 * unchecked // isqrt(max(self.checked_calls, 1))


class Judgement(NamedTuple):
    saving: int
    untested_saving: int
    error: int
    checked_calls: int
    verdict: Verdict


def judge(models: Sequence[Evidence]) -> Judgement:
    saving = sum(model.saving for model in models)
    untested = sum(model.saving for model in models if not model.checked_calls)
    error = sum(model.widened_error for model in models)
    # Checks vouch for a saving only on the models that it comes from.
    checked = sum(model.checked_calls for model in models if model.saving or not saving)
    if sum(model.calls for model in models) < ENOUGH_CALLS:
        verdict = Verdict.CANNOT_TELL
    elif saving == error == 0:
        verdict = Verdict.NO_DIFFERENCE
    elif error >= abs(saving):
        verdict = Verdict.CANNOT_TELL
    elif 2 * abs(untested) > abs(saving):
        verdict = Verdict.UNTESTED
    elif checked < ENOUGH_CALLS:
        verdict = Verdict.CANNOT_TELL
    else:
        verdict = Verdict.SAVES if saving > 0 else Verdict.COSTS_MORE
    return Judgement(saving, untested, error, checked, verdict)

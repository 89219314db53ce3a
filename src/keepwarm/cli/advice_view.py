"""The recommendation, in the same words for `report`, `explain`, `replay` and the dashboard."""

from keepwarm.cli.common import printable
from keepwarm.cli.display import dollars, percent, plain_console
from keepwarm.tools.recommending import Change, Recommendation


def recommended(it: Recommendation) -> str:
    """Empty where there is no advice to give."""
    if not it.input_usd:
        return ""
    if not it.steps:
        return "Recommended: change nothing. No further setting would save 1% of the input."
    if not it.saves_usd:
        return "Recommended: leave keepwarm's edits off."
    share = f"{percent(it.saves_usd / it.input_usd)} of the input"
    return f"Recommended, for an estimated saving of {dollars(it.saves_usd)} ({share}):"


def step_line(step: Change) -> str:
    verb = "Costs" if step.saves_usd < 0 else "Saves"
    return f"{verb} {dollars(abs(step.saves_usd))}. It lets keepwarm {step.lets}."


def show_recommendation(it: Recommendation) -> None:
    say = plain_console().print
    if headline := recommended(it):
        say(f"\n{headline}", style="bold")
    for number, step in enumerate(it.steps, 1):
        say(f"{number}. {step_line(step)}")
        for command in step.commands:
            say(f"     {printable(command)}", style="cyan", soft_wrap=True)
    if it.notes:
        say("\n" * (not headline) + "\n".join(it.notes))

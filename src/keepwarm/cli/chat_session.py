"""The loop of `keepwarm chat`: it reads each line, and sends it or runs it as a slash command."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from keepwarm.accounting.record import Record
from keepwarm.agent.conversation import COMPACT_AT, Conversation
from keepwarm.agent.prompt import Prompt
from keepwarm.cli.chat_link import Answer, Link
from keepwarm.cli.chat_view import View
from keepwarm.errors import KeepwarmError
from keepwarm.providers.rules import Control, Rules
from keepwarm.tools.replay.filler import prose

HELP = """\
/remember TEXT  Give the model a memory, with no cache miss
/compact        Replace the history with a summary
/retry          Send again the message that failed
/status         Show the last turn's figures, and the totals
/save FILE      Save the chat, for --resume
/quit           Leave, as does Ctrl-D
Ctrl-C stops a reply. To begin a message with a slash, type two."""

LARGEST_PROMPT = 16 * 2**20  # bytes; more than any model's context holds
_LEAST_TOKENS = 600  # so that the prompt outweighs a short message where there is no minimum
_MARGIN = 1.5  # over the minimum, since the tokens are only estimated
_INSTRUCTIONS = "You are a helpful assistant in a terminal. Answer briefly, in plain text."
_PADDING = "These lines only make the prompt long enough to be cached. Ignore them.\n"


class Session:
    def __init__(
        self, link: Link, view: View, most_tokens: int, system: Path | None, resume: Path | None
    ) -> None:
        self._link, self._view, self._most_tokens = link, view, most_tokens
        self._prompt = _default_prompt(link.rules) if system is None else _read_prompt(system)
        self._interactive = sys.stdin.isatty()
        self._records: list[Record] = []
        self._last: Answer | None = None
        self._unanswered: str | None = None
        if resume is not None:
            self._chat = self._resume(resume, own_prompt=system is not None)
        else:
            self._chat = Conversation(
                self._prompt,
                model=link.model,
                dialect=link.dialect.name,
                profile=link.endpoint.profile,
                compact_at=COMPACT_AT,
            )

    def run(self) -> None:
        """Piped input ends at an error, as later lines may rest on that one."""
        self._greet()
        try:
            for line in filter(str.strip, _typed() if self._interactive else _piped()):
                if line.strip() in ("/quit", "/exit"):
                    break
                try:
                    self._obey(line)
                except (KeepwarmError, OSError) as error:
                    if not self._interactive:
                        raise
                    again = "\nType /retry to send it again." * (self._unanswered is not None)
                    self._view.note(f"{error}{again}", "red")
                except KeyboardInterrupt:
                    if not self._interactive:
                        raise
        finally:
            self._view.total(self._records)

    def _greet(self) -> None:
        link, note = self._link, self._view.note
        if link.simulated:
            note(f"A simulated {link.model}: no key, no network, no real bill.", "bold")
            note("For a real model, give --provider and --model.")
        else:
            note(f"{link.model} on {link.endpoint.name}.", "bold")
        tokens = round(len(self._prompt.stable.encode()) / link.rules.tokens.prose)
        if link.rules.control is Control.NONE:
            note("This model has no prompt cache in this API.", "yellow")
        elif tokens < link.rules.minimum:
            note(
                f"Your system prompt has about {tokens:,} tokens, and this model caches nothing "
                f"under {link.rules.minimum:,}. Expect no hits until the chat is that long.",
                "yellow",
            )
        elif self._interactive:
            note(f"The system prompt has about {tokens:,} tokens. The second turn should hit.")
        if not link.endpoint.edits:
            note('prompt_cache is "off" for this provider, so keepwarm only meters.', "yellow")
        if self._interactive:
            note("/help lists the commands.")

    def _obey(self, line: str) -> None:
        if not line.startswith("/") or line.startswith("//"):
            self._turn(line.removeprefix("/"))
            return
        match line.strip().split(maxsplit=1):
            case ["/help"]:
                self._view.note(HELP, "none")
            case ["/remember", text]:
                self._chat.remember(text)
                self._view.note("Remembered. It goes with your next message.")
            case ["/compact"]:
                self._compact()
            case ["/retry"] if self._unanswered is not None:
                self._turn(self._unanswered)
            case ["/retry"]:
                raise KeepwarmError("There is nothing to send again.")
            case ["/status"] if self._last is not None:
                self._view.status(self._last)
                self._view.total(self._records)
            case ["/status"]:
                self._view.note("Nothing has been sent yet.")
            case ["/save", name]:
                self._save(Path(name.strip("\"'")).expanduser())
            case [name, *_]:
                uses = [row[:16].strip() for row in HELP.splitlines() if row.split()[0] == name]
                raise KeepwarmError(f"Type {uses[0]}." if uses else f"No {name}; see /help.")

    def _turn(self, text: str) -> None:
        """A message joins the history only with a reply, so a refused one spoils no later turn."""
        self._unanswered = text
        if self._chat.needs_compaction:
            self._compact()
        trial = Conversation.loads(self._chat.dumps(), self._prompt)
        trial.say(text)
        answer = self._ask("turn", trial.request(), self._view.stream)
        assembly = answer.assembly
        if assembly.text.strip():
            trial.add(assembly.text_reply() if answer.interrupted else assembly.reply())
            self._chat, self._unanswered = trial, None
        if assembly.out_of_tokens:
            self._view.note("The reply reached --max-tokens.", "yellow")
        if answer.interrupted:
            raise KeyboardInterrupt

    def _compact(self) -> None:
        request = self._chat.compaction_request()
        self._view.note("Summarizing the history.")
        answer = self._ask("summary", request, lambda _: None)
        if answer.interrupted:
            raise KeyboardInterrupt
        if answer.assembly.out_of_tokens:
            raise KeepwarmError("The summary reached --max-tokens, so the history was kept.")
        self._chat.compact(answer.assembly.reply())
        self._view.note("The summary now stands for the history.")

    def _ask(self, kind: str, request: dict[str, object], show: Callable[[str], None]) -> Answer:
        self._last = answer = self._link.ask(request, self._most_tokens, show)
        self._records.append(answer.record)
        self._view.turn(len(self._records), kind, answer)
        if answer.error:
            raise KeepwarmError(answer.error)
        return answer

    def _save(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise KeepwarmError(f"There is no folder {path.parent}.")
        if path.exists() and not (path.is_file() and self._is_saved_chat(path)):
            raise KeepwarmError(f"{path} exists and is not a saved chat. Choose another name.")
        self._chat.save(path)
        self._view.note(f"Saved to {path}.")

    def _is_saved_chat(self, path: Path) -> bool:
        with suppress(KeepwarmError):
            return bool(Conversation.load(path, self._prompt))
        return False

    def _resume(self, path: Path, *, own_prompt: bool) -> Conversation:
        chat = Conversation.load(path, self._prompt)
        if (chat.model, chat.dialect) != (self._link.model, self._link.dialect.name):
            raise KeepwarmError(f"{path} needs --model {chat.model} --dialect {chat.dialect}.")
        has_begun = chat.total_input or chat.compactions
        # Otherwise the default prompt would silently take the place of the user's.
        if has_begun and not own_prompt and _PADDING.strip() not in chat.dumps():
            raise KeepwarmError(f"{path} has a system prompt of its own. Give --system again.")
        return chat


def _default_prompt(rules: Rules) -> Prompt:
    size = round(max(_LEAST_TOKENS, rules.minimum * _MARGIN) * rules.tokens.prose)
    return Prompt().add("padding", _PADDING + prose(size, "chat")).add("rules", _INSTRUCTIONS)


def _read_prompt(path: Path) -> Prompt:
    with path.open("rb") as file:
        data = file.read(LARGEST_PROMPT + 1)
    if len(data) > LARGEST_PROMPT:
        raise KeepwarmError(f"{path} is over {LARGEST_PROMPT >> 20} MB, too long for a prompt.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().strip()
    except UnicodeError:
        raise KeepwarmError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text:
        raise KeepwarmError(f"{path} is empty.")
    return Prompt().add("rules", text)


def _piped() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    return (line.rstrip("\r\n") for line in sys.stdin)


def _typed() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if sys.platform != "win32":
        with suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would put its prompt among the replies
                print("you> ", end="", file=sys.stderr, flush=True)
            yield input("you> " * sys.stdout.isatty())
        except KeyboardInterrupt:
            print("\nCtrl-D or /quit leaves.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return

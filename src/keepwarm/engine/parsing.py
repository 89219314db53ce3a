"""Makes a `Parsed` of a request: where it goes, whose it is, its prompt and its conversation."""

import json
from base64 import urlsafe_b64decode
from collections.abc import Mapping
from os import urandom
from urllib.parse import parse_qs, urlsplit

from msgspec import DecodeError
from msgspec.structs import replace

from keepwarm.access import TOKEN_HEADER
from keepwarm.accounting.record import Flag
from keepwarm.cache.conversations import Conversation, Thread
from keepwarm.cache.layout import Layout
from keepwarm.engine.editing import lay_out
from keepwarm.engine.hinting import for_upstream, hints_for
from keepwarm.engine.memory import Memory
from keepwarm.engine.services import Services
from keepwarm.engine.values import Incoming, Parsed
from keepwarm.formats import dialect_for
from keepwarm.formats.base import Dialect
from keepwarm.formats.document import Document

_KEY_HEADERS = ("x-api-key", "api-key", "x-goog-api-key", "authorization")
_TENANCY_HEADERS = ("openai-organization", "chatgpt-account-id", "anthropic-workspace-id")
_BODY_SEALS = ("x-amz-content-sha256", "content-digest", "content-md5", "digest", "signature")
# Opaque tokens that are replaced every hour or so, and say nothing of their owner.
_ROTATING = ("sk-ant-oat", "ya29.", "ASIA", "bedrock-api-key-")
_SUBSCRIPTION_HOSTS = ("chatgpt.com", "githubcopilot.com", "cloudcode-pa.googleapis.com")
_OWNER_CLAIMS = ("iss", "tid", "oid", "sub")
_SHARE_HEADER = "x-keepwarm-rollout"  # so that a client in shadow is not edited by its proxy


def parse(services: Services, incoming: Incoming) -> Parsed | None:
    """None if it is no model call."""
    parsed = _address(services, incoming)
    if parsed is None:
        return None
    if parsed.document is None:
        services.notices.once("A request that is not plain JSON was sent as it came.")
    else:
        try:
            return read_prompt(services.memory, parsed, parsed.document)
        except Exception as error:
            services.notices.fault("A request was sent without cache metadata", error)
    return replace(parsed, editable=False, flags=(*parsed.flags, Flag.UNREAD))


def outgoing_headers(incoming: Incoming) -> dict[str, str]:
    headers = for_upstream(incoming.headers)
    if incoming.relayed is not None:
        lowered = {name.lower(): value for name, value in incoming.headers.items()}
        headers |= hints_for(lowered, incoming.hints).as_headers()
        headers |= {name: value for name, value in lowered.items() if name == TOKEN_HEADER}
    return headers


def _address(services: Services, incoming: Incoming) -> Parsed | None:
    dialect = dialect_for(urlsplit(incoming.url).path.rstrip("/"))
    if not incoming.body or dialect is None:
        return None
    try:
        document = Document.parse(incoming.body, services.memory.slicer)
    except (DecodeError, RecursionError, UnicodeDecodeError):
        document = None
    return addressed(services, incoming, dialect, document)


def addressed(
    services: Services, incoming: Incoming, dialect: Dialect, document: Document | None = None
) -> Parsed:
    """All that is known of a request before its prompt is read."""
    url, catalog, keyed = urlsplit(incoming.url), services.catalog, services.memory.keyed
    path, relayed = url.path.rstrip("/"), incoming.relayed
    headers = {name.lower(): value for name, value in incoming.headers.items()}
    endpoint = catalog.endpoint(relayed.url if relayed else incoming.url, dialect.name)
    if (asked := _share_in(headers)) < endpoint.rollout:
        endpoint = replace(endpoint, rollout=asked)
    outgoing = outgoing_headers(incoming)
    if relayed and endpoint.edits and endpoint.rollout < 1:
        outgoing[_SHARE_HEADER] = str(endpoint.rollout)
    model = catalog.model(dialect.model_in(path) or (document and document.model()) or "")
    credential = incoming.account or credential_in(headers, url.query)
    account = keyed(endpoint.origin, endpoint.scope or owner_of(credential, headers))
    signed = is_signed(headers, url.query)
    flags: tuple[Flag, ...] = (Flag.SIGNED,) if signed else ()
    if relayed:  # what the proxy learns from the same call is kept apart
        account, flags = keyed(account, relayed.side), (*flags, Flag.RELAYED)
    hints = hints_for(headers, incoming.hints)
    return Parsed(
        id=urandom(16).hex(),
        at=services.clock(),
        url=incoming.url,
        headers=outgoing,
        body=incoming.body,
        document=document,
        output_limit=dialect.output_limit(document) if document else None,
        dialect=dialect,
        endpoint=endpoint,
        model=model,
        rules=catalog.rules(endpoint, dialect.name, model),
        editable=endpoint.edits and dialect.editable(path) and not signed,
        relayed=relayed,
        flags=flags,
        account=account,
        owner=keyed(account, ascii(hints.tenant)) if hints.tenant else account,
        subscription=services.settings.keep_alive
        and is_subscription(incoming.url, headers, incoming.account),
        hints=hints,
        trace=services.trace_context(headers),
        conversation=Conversation.new(),
    )


def _share_in(headers: dict[str, str]) -> float:
    """The largest rollout that the request's sender allows."""
    try:
        return max(0.0, float(headers.get(_SHARE_HEADER, 1)))
    except ValueError:
        return 0.0


def read_prompt(memory: Memory, parsed: Parsed, document: Document) -> Parsed:
    if parsed.dialect.in_thread(document):
        parsed = replace(parsed, in_thread=True)
    if (previous := parsed.dialect.continues(document)) is not None:
        parsed = _follow_stored(memory, parsed, document, previous)
        return replace(parsed, prompt=lay_out(memory, parsed, document))
    layout = lay_out(memory, parsed, document)
    thread = _new_thread(parsed, layout) if parsed.in_thread else None
    return replace(_follow(memory, parsed, layout), prompt=layout, thread=thread)


def _new_thread(parsed: Parsed, layout: Layout) -> Thread:
    dialect, request, rules = parsed.dialect, layout.request, parsed.rules
    held = [(index, ttl) for index, ttl in request.markers if index < layout.messages.start]
    return Thread(
        markers=tuple(rules.lifetime(ttl).name for _, ttl in held[: rules.max_markers]),
        automatic=dialect.request_marker(request.document) is not None,
        runs_code=dialect.may_run_code(request.document),
        marked_tokens=layout.tokens(held[-1][0]) if held else 0,
    )


def _follow(memory: Memory, parsed: Parsed, layout: Layout) -> Parsed:
    """Find the request's conversation, even if its history has been edited."""
    conversation, found_at, is_edited = memory.conversations.find(
        layout, parsed.dialect, parsed.owner
    )
    last = memory.conversations.last_of(conversation)
    before = last if last and last.fingerprint.tail else None
    return replace(
        parsed, conversation=conversation, found_at=found_at, before=before, rewritten=is_edited
    )


def _follow_stored(memory: Memory, parsed: Parsed, document: Document, previous: str) -> Parsed:
    """The provider has the earlier turns, and the request names the last reply."""
    stored = memory.keyed(parsed.account, previous)
    conversation = memory.conversations.holding(stored) or parsed.conversation
    before = memory.conversations.last_of(conversation)
    thread = conversation.thread if parsed.in_thread else None
    if thread is not None and parsed.dialect.may_run_code(document):
        thread = replace(thread, runs_code=True)
    if parsed.in_thread and before is not None and before.fingerprint.reply != stored:
        before = None  # a fork, from a turn of which nothing is kept
    return replace(parsed, stored=stored, conversation=conversation, before=before, thread=thread)


# Whose call it is, and whether its bytes are sealed by a signature


def credential_in(headers: Mapping[str, str], query: str) -> str:
    value = next((headers[name] for name in _KEY_HEADERS if headers.get(name)), "")
    if value.startswith("AWS4-"):
        return value.partition("Credential=")[2].partition("/")[0]
    if not value and query:
        return parse_qs(query).get("key", [""])[0]
    return value.rpartition(" ")[2]


def owner_of(credential: str, headers: Mapping[str, str]) -> tuple[str | None, ...]:
    """What stays the same about a credential when it rotates. Hash it before keeping it."""
    rotating = next((kind for kind in _ROTATING if credential.startswith(kind)), None)
    owner = rotating or _token_owner(credential) or credential
    return (owner, *map(headers.get, _TENANCY_HEADERS))


def is_subscription(url: str, headers: Mapping[str, str], credential: str | None = None) -> bool:
    """Whether a person's plan pays for this, not an API account. `headers` are in lower case."""
    token = credential or credential_in(headers, "")
    return (
        token.startswith("sk-ant-oat")
        or "sk-ant-oat" in headers.get("authorization", "")
        or "oauth-" in headers.get("anthropic-beta", "")
        or "chatgpt-account-id" in headers
        or (urlsplit(url).hostname or "").endswith(_SUBSCRIPTION_HOSTS)
        or b"chatgpt_account_id" in _claims(token)
    )


def is_signed(headers: Mapping[str, str], query: str) -> bool:
    return (
        headers.get("authorization", "").startswith("AWS4-")
        or "x-amz-signature=" in query.lower()
        or any(name in headers for name in _BODY_SEALS)
    )


def _token_owner(token: str) -> str | None:
    """The subject of a JSON Web Token. It only keeps statistics apart, so it is not verified."""
    if not token.startswith("eyJ") or token.count(".") != 2:
        return None
    try:
        claims = json.loads(_claims(token))
        owner = [claims.get(name) for name in _OWNER_CLAIMS]
    except (ValueError, AttributeError):
        return None
    return repr(owner) if any(owner[1:]) else None


def _claims(token: str) -> bytes:
    try:
        return urlsafe_b64decode(token.split(".")[1] + "==")
    except (IndexError, ValueError):
        return b""

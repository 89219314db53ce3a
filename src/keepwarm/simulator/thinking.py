"""Signatures that bind a thinking block to what came before it."""

from base64 import b64encode

from xxhash import xxh3_64_intdigest as digest

from keepwarm.simulator.prompt import Prompt, Refusal

# Twelve bytes, and twelve for each field below, so that the parts of the base64 text line up.
ISSUER = b64encode(b"simulated-v1").decode()


def check_and_sign(prompt: Prompt) -> str:
    """Refuse or drop thinking whose prefix has changed; the signature for the reply's thinking.

    A signature names the content before its block, and the thinking block before it. The second
    is compared only if an earlier one is still there: thinking may be dropped from the start, but
    not from the middle. Signatures of other issuers cannot be checked, and pass.
    """
    content, earlier = 0, ""
    kept = []
    for block in prompt.blocks:
        if block.kind == "thinking":
            signature, expected = block.label, ISSUER + _field(content) + earlier
            checked = prompt.rules.binds_thinking and signature.startswith(ISSUER)
            if checked and not signature.startswith(expected):
                if prompt.drops_unbound_thinking:
                    continue
                raise Refusal(
                    "Invalid `signature` in `thinking` block: the block is bound to a different "
                    "conversation. The system prompt, tools or messages before it have changed."
                )
            earlier = _field(digest(signature.encode()))
        elif block.kind != "setting":
            content = block.after(content)
        kept.append(block)
    prompt.blocks = kept
    return ISSUER + _field(content) + earlier


def _field(value: int) -> str:
    return b64encode(value.to_bytes(12)).decode()

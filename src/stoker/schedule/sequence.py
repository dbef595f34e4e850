"""The worker's record of one request."""

from array import array
from hashlib import blake2b

from stoker.contract.messages import FinishReason, Request
from stoker.contract.settings import PAGE_TOKENS


class Sequence:
    def __init__(self, request: Request, page_tokens: int = PAGE_TOKENS) -> None:
        self.request = request
        self.page_tokens = page_tokens
        self.tokens = array("i", request.tokens)
        self.pages = array("i")
        self.planned = 0  # tokens that are in the cache once every planned step has run
        self.draft: list[int] = []  # guesses at the next tokens, until they are verified
        self.awaited = False  # its next token is being drawn
        self.started = self.ended = False
        self.fault = ""  # an exception of its own, which ends it with the current step
        self.overtaken = 0  # by short prompts, while it waited for pages
        self.slot = 0  # of its recurrent state, while it runs
        self.stops: list[int] = []  # positions ahead at which that state is to be saved
        self.saved_at = 0  # the position of the latest snapshot
        self.anchor = b""  # the key of the last snapshot within its prompt, whoever took it
        self.saved: list[bytes] = []  # the keys of snapshots that it resumed, or took in its prompt
        self.interim = b""  # of those, one that serves only until the prefill gets further
        self.rolling: list[bytes] = []  # the keys of the last two in its reply
        # Positions whose logits are still needed to score the prompt's next token.
        wanted = request.params.prompt_logprobs is not None and not self.generated
        self.unscored = range(request.prompt_length - 1 if wanted else 0)
        self._keys = [blake2b(request.cache_salt, digest_size=16, person=b"salt").digest()]
        # A picture enters the key of the page where it starts, and so those of all later ones.
        self._pictures: dict[int, bytes] = {}
        for tile in request.image_tiles:
            page, label = tile.start // self.page_tokens, f"picture {tile.start} ".encode()
            self._pictures[page] = self._pictures.get(page, b"") + label + tile.digest

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def goal(self) -> int:
        """How far it can be planned. A decode need not wait for its token, unless that is the last.

        If the token then ends the reply, its row was computed in vain.
        """
        known = len(self.tokens)
        goes_on = self.awaited and self.generated + 1 != self.request.params.max_tokens
        return known + (goes_on and self.planned == known)

    @property
    def reusable_pages(self) -> int:
        """A cached page gives no logits, so it can only cover positions that need none."""
        return (self.unscored.start if self.unscored else len(self.tokens) - 1) // self.page_tokens

    def key(self, page: int) -> bytes:
        """Names a full page by its tokens and pictures, all before it and the request's salt."""
        for index in range(len(self._keys) - 1, page + 1):
            content = self.tokens[
                index * self.page_tokens : (index + 1) * self.page_tokens
            ].tobytes()
            content += self._pictures.get(index, b"")
            self._keys.append(blake2b(self._keys[-1] + content, digest_size=16).digest())
        return self._keys[page + 1]

    def finish_reason(self) -> FinishReason | None:
        if self.generated and self.tokens[-1] in self.request.stop_tokens:
            return "stop"
        return "length" if self.generated == self.request.params.max_tokens else None

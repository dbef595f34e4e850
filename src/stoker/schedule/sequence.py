"""The worker's record of one request."""

from array import array
from hashlib import blake2b

from stoker.contract.messages import FinishReason, Request
from stoker.contract.settings import PAGE_TOKENS


class Sequence:
    def __init__(self, request: Request, page_tokens: int = PAGE_TOKENS) -> None:
        self.request = request
        self.id = request.id
        self.page_tokens = page_tokens
        self.tokens = array("i", request.tokens)  # the prompt, and then the output
        self.draft_tokens: list[int] = []  # guesses at the next tokens, until they are verified
        # As in vLLM, this counts a token as soon as its step is scheduled. It never counts a draft.
        self.num_computed_tokens = 0
        self.is_sampling = False  # its next token is being sampled, and has not been read yet
        self.was_admitted = False
        self.is_finished = False
        self.fault = ""  # an exception of its own, which ends it with the current step

        # The cache manager sets these while the sequence runs.
        self.page_tables: list[array[int]] = []  # one for each cache group
        self.state_slot = 0  # the row that holds its recurrent state

        # The logits at these positions are still needed, to score the prompt's next tokens.
        wants_scores = request.params.prompt_logprobs is not None and not self.num_output_tokens
        self.unscored_positions = range(request.prompt_length - 1 if wants_scores else 0)

        self._salt_key = blake2b(request.cache_salt, digest_size=16, person=b"salt").digest()
        self._page_keys: list[bytes] = []
        # A tile enters the key of the page where it starts, and so the keys of all later ones.
        self._tiles_by_page: dict[int, bytes] = {}
        for tile in request.image_tiles:
            page = tile.start // page_tokens
            label = f"tile {tile.start} ".encode() + tile.digest
            self._tiles_by_page[page] = self._tiles_by_page.get(page, b"") + label

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def num_schedulable_tokens(self) -> int:
        """The position up to which it can be scheduled.

        A decode need not wait until its token has been read, unless that is the reply's last. If
        the token then ends the reply, its row was computed in vain.
        """
        num_known = len(self.tokens)
        if not self.is_sampling or self.num_computed_tokens != num_known:
            return num_known
        is_last = self.num_output_tokens + 1 == self.request.params.max_tokens
        return num_known if is_last else num_known + 1

    @property
    def num_reusable_pages(self) -> int:
        """A cached page gives no logits, so a hit can only cover positions that need none."""
        if self.request.pooling and not self.request.pooling.reads_prefix_cache:
            return 0
        if self.unscored_positions:
            return self.unscored_positions.start // self.page_tokens
        return (len(self.tokens) - 1) // self.page_tokens

    def page_key(self, page: int) -> bytes:
        """Returns a full page's hash, of the salt and of all tokens and images up to its end."""
        keys = self._page_keys
        for index in range(len(keys), page + 1):
            first = index * self.page_tokens
            content = keys[-1] if keys else self._salt_key
            content += self.tokens[first : first + self.page_tokens].tobytes()
            content += self._tiles_by_page.get(index, b"")
            keys.append(blake2b(content, digest_size=16).digest())
        return keys[page]

    def page_keys(self, num_pages: int) -> list[bytes]:
        if num_pages:
            self.page_key(num_pages - 1)
        return self._page_keys[:num_pages]

    def finish_reason(self) -> FinishReason | None:
        if self.num_output_tokens and self.tokens[-1] in self.request.stop_tokens:
            return "stop"
        return "length" if self.num_output_tokens == self.request.params.max_tokens else None

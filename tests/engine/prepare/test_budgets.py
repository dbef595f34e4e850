"""Preparing a request takes bounded work, and stops when its client leaves."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from stoker import SamplingParams
from stoker.api.dialects.tokens.pairs import Pairs
from stoker.contract.budget import Account, Budget, ClientLeftError, current_account
from stoker.contract.errors import PromptTooLongError
from stoker.contract.settings import Settings
from stoker.engine.prepare import constraints
from stoker.engine.prepare.grammar_check import GrammarChecker
from stoker.engine.prepare.prompts import PromptChecker
from stoker.tokenizer.tokenizer import Tokenizer
from support.processes import wait_for
from support.text.tokenizers import PROSE, train_tokenizer, watched_tokenizer


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def folder(request, tmp_path_factory):
    return train_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)


def checker(tokenizer, context):
    plan = SimpleNamespace(
        vocab_size=1000, max_model_len=context, cache_bytes=0, max_image_tokens=None
    )
    formats = SimpleNamespace(markers=(), markup="", reasoning=None)
    return PromptChecker(tokenizer, None, formats, Settings(model=""), plan, {1})


def as_request(account, work, *args):
    context = contextvars.copy_context()
    context.run(current_account.set, account)
    return context.run(work, *args)


def test_tokenising_stops_once_a_text_is_surely_too_long_or_its_client_has_left(folder):
    tokenizer, lengths = watched_tokenizer(folder)
    prompts, text = checker(tokenizer, 30_000), "id=4711 ok\n" * 200_000
    with pytest.raises(PromptTooLongError, match="at least") as refusal:
        prompts.encode(text, add_special_tokens=True, must_fit=True)
    assert refusal.value.tokens > 30_000 and sum(lengths) < len(text) / 8
    lengths.clear()
    account = Account(Budget(1))
    account.leave()
    with pytest.raises(ClientLeftError):
        as_request(account, lambda: prompts.encode(text, add_special_tokens=False))
    assert not lengths


@pytest.mark.parametrize("item_first", [False, True])
def test_scoring_tokenises_its_query_once_and_gets_each_pair_s_tokens(folder, item_first):
    (tokenizer, lengths), query = watched_tokenizer(folder), (PROSE * 3)[1003:15_006]
    items = ["", "s", " the", "\n\n", "ing 12", "🙂"] * 4
    options = {"item_first": item_first, "add_special_tokens": True}
    pairs = Pairs(checker(tokenizer, 30_000), query, items, **options)
    assert sum(length >= len(query) for length in lengths) == 1
    for item, row in zip(items, pairs.prompts, strict=True):
        text = item + query if item_first else query + item
        assert pairs.tokens(row) == tokenizer.encode(text, add_special_tokens=True)
        assert row.length - len(row.query_range) < row.length / 8


def test_slow_grammars_take_turns_behind_which_no_other_waits(folder, monkeypatch):
    tried, finish = [], threading.Event()

    def compiles_within(self, grammar, seconds):
        if "slow" in grammar and seconds == constraints.COMPILE_SECONDS:
            tried.append(grammar)
            return finish.wait(60)
        return "slow" not in grammar

    def build(regex):
        params = SamplingParams(structured_outputs={"regex": regex})
        return builder.build(params, [0], None, "structured_outputs")

    monkeypatch.setattr(GrammarChecker, "compiles_within", compiles_within)
    builder = checker(Tokenizer(folder), 100).constraints
    first, second, third = (Account(Budget(1)) for _ in range(3))
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(as_request, first, build, "slow1")
        wait_for(lambda: tried)
        queued = pool.submit(as_request, second, build, "slow2")
        assert not as_request(third, build, "quick").slow
        second.leave()
        assert isinstance(queued.exception(60), ClientLeftError) and not running.done()
        finish.set()
    assert running.result().slow and build("slow1").slow and len(tried) == 1

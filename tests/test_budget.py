"""The parts of the front's budgets, each against the plain way of doing its job."""

import contextvars
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import hypothesis
import hypothesis.strategies as st
import pytest
import tokenizers

from stoker import SamplingParams
from stoker.api.dialects.tokens.pairs import Pairs
from stoker.api.web import bodies
from stoker.contract.budget import Account, Budget, ClientLeftError, current_account
from stoker.contract.errors import PromptTooLongError, RequestError
from stoker.contract.messages import Abort, ConstraintSpec, GrammarVocab, Request, Score, Submit
from stoker.contract.settings import Settings
from stoker.engine.prepare import constraints
from stoker.engine.prepare.grammar_check import Vetter
from stoker.engine.prepare.prompts import PromptChecker
from stoker.engine.scores import ScoreList
from stoker.tokenizer import windows
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.worker.sampling.constraints import GrammarCompiler
from stoker.worker.sampling.grammar_queue import GrammarQueue
from support import ROOT, wait_for

PROSE = (ROOT / "docs/architecture.md").read_text()
UNITS = ["a", " ", "\n", " \n", "7", "=", "字", "🙂", "<s>", "e\u0301", "ab"]
SPLIT = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def folder(request, tmp_path_factory):
    """A tokenizer of either kind, which puts a token on each side of a text."""
    made, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    if request.param == "bytes":
        words = steps.Sharding(tokenizers.Regex(SPLIT), "isolated")
        made.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
        made.decoder, alphabet = tokenizers.decoders.ByteLevel(), steps.ByteLevel.alphabet()
    else:
        made.pre_tokenizer = steps.Metaspace(prepend_scheme="first", split=False)
        made.decoder, alphabet = tokenizers.decoders.Metaspace(prepend_scheme="first"), []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet
    )
    made.train_from_iterator([*PROSE.splitlines(), *[unit * 16 for unit in UNITS] * 30], trainer)
    made.add_tokens(["=" * 80])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    path = tmp_path_factory.mktemp("tokenizer")
    made.save(str(path / "tokenizer.json"))
    return path


def watched(folder):
    """A tokenizer, and the length of each text that it has been given."""
    tokenizer, lengths = Tokenizer(folder), []
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    return tokenizer, lengths


def checker(tokenizer, context):
    plan = SimpleNamespace(vocab_size=1000, max_model_len=context, cache_bytes=0)
    formats = SimpleNamespace(markers=(), markup="", reasoning=None)
    return PromptChecker(tokenizer, None, formats, Settings(model=""), plan, {1})


def mixed_text(rng, length):
    text = ""
    while len(text) < length:
        start = rng.randrange(len(PROSE))
        text += PROSE[start : start + rng.randrange(3000)] + rng.choice(UNITS) * rng.randrange(3000)
    return text


def as_request(account, work, *args):
    context = contextvars.copy_context()
    context.run(current_account.set, account)
    return context.run(work, *args)


def test_a_budget_lets_one_holder_overdraw_and_the_others_wait():
    budget, (first, second, third, fourth) = Budget(10), [object() for _ in range(4)]
    assert budget.ask(first, 8) is None and budget.ask(second, 1000) is None
    waiting = budget.ask(third, 5)
    assert not waiting.done() and budget.ask(fourth, 2) is None
    budget.release(fourth)
    assert not waiting.done()
    budget.release(first)
    assert waiting.done() and not budget.contended


def test_a_wait_for_a_budget_ends_when_the_client_leaves():
    kept = Budget(10)
    holder, waiter = Account(kept), Account(kept)
    holder.keep(20, "images", "messages")
    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(waiter.keep, 20, "images", "messages")
        wait_for(lambda: kept.contended)
        waiter.leave()
        assert isinstance(waited.exception(60), ClientLeftError)
    with pytest.raises(RequestError, match=r"With its images, .* limit for one request"):
        holder.keep(11, "images", "messages")


@pytest.mark.parametrize("seed", range(4))
def test_windows_give_the_tokens_and_the_text_of_one_call(folder, monkeypatch, seed):
    monkeypatch.setattr(windows, "WINDOW", 4096)
    tokenizer, text = Tokenizer(folder), mixed_text(random.Random(seed), 40_000)
    windowed, special = windows.WindowedTokenizer(tokenizer), seed % 2 == 0
    parts = list(windowed.encode(text, add_special_tokens=special))
    whole = tokenizer.encode(text, add_special_tokens=special)
    assert len(parts) > 4 and [token for part in parts for token in part] == whole
    assert windowed.decode(whole) == tokenizer.decode(whole)


def test_windows_decode_a_run_of_characters_that_sentencepiece_spells_in_bytes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(windows, "WINDOW", 1001)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = tokenizers.decoders.ByteFallback()
    made.save(str(tmp_path / "tokenizer.json"))
    text = "字" * 2000
    assert windows.WindowedTokenizer(Tokenizer(tmp_path)).decode(list(text.encode())) == text


@pytest.mark.parametrize("unit", ["a", "7", "=", "🙂", "ab", "word "])
def test_a_run_is_never_tokenised_whole(folder, monkeypatch, unit):
    monkeypatch.setattr(windows, "WINDOW", 4096)
    (tokenizer, lengths), text = watched(folder), unit * (20_000 // len(unit))
    parts = list(windows.WindowedTokenizer(tokenizer).encode(text, add_special_tokens=False))
    assert max(lengths) < 10_000
    whole = tokenizer.encode(text, add_special_tokens=False)
    assert [token for part in parts for token in part] == whole


def test_tokenising_stops_once_a_text_is_surely_too_long_or_its_client_has_left(folder):
    tokenizer, lengths = watched(folder)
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
    (tokenizer, lengths), query = watched(folder), PROSE[1003:15_006]
    items = ["", "s", " the", "\n\n", "ing 12", "🙂"] * 4
    options = {"item_first": item_first, "add_special_tokens": True}
    pairs = Pairs(checker(tokenizer, 30_000), query, items, **options)
    assert sum(length >= len(query) for length in lengths) == 1
    for item, row in zip(items, pairs.rows, strict=True):
        text = item + query if item_first else query + item
        assert pairs.tokens(row) == tokenizer.encode(text, add_special_tokens=True)
        assert row.length - len(row.shared) < row.length / 8


def test_threads_keep_no_words(folder):
    """In a process of its own, where freed memory cannot hide the growth."""
    program = """
import random, resource, sys, threading, pathlib
from stoker.tokenizer.tokenizer import Tokenizer
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]))
def work(rng):
    for _ in range(3000):
        tokenizer.encode("".join(rng.choices("qzxjkvw", k=200)), add_special_tokens=False)
    ready.wait()
def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
before, sizes = resident(), []
ready = threading.Barrier(2, lambda: sizes.append(resident()))
threading.Thread(target=work, args=[random.Random(0)]).start()
work(random.Random(1))
print((sizes[0] - before) >> 20)
"""
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, check=True)
    assert int(done.stdout) < 8  # a cache of these words takes over 20 MiB


VALUES = st.recursive(
    st.none() | st.integers(-5, 10**6) | st.floats(allow_nan=False) | st.text('a"\\[]{},:\n字'),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(st.lists(st.integers(0, 999)), max_size=3)
        | st.dictionaries(st.text('k"', max_size=3), inner, max_size=3)
    ),
    max_leaves=12,
)


@hypothesis.given(VALUES, st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_body_parsed_in_slices_equals_one_parsed_whole(value, indent, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SLICE_BYTES", size)
        text = json.dumps({"field": [value], "other": {"inner": value}}, indent=indent)
        assert bodies.parse_object(bytearray(text.encode())) == json.loads(text)


@pytest.mark.parametrize("ids", ["[1,2,,3]", "[1,2,3,]", "[1 2,3,4]", "[[1,2],[3,4],]", "[1,2,-]"])
def test_a_bad_list_of_ids_is_not_json(monkeypatch, ids):
    monkeypatch.setattr(bodies, "_SLICE_BYTES", 2)
    with pytest.raises(RequestError, match="not valid JSON"):
        bodies.parse_object(bytearray(b'{"prompt": %s}' % ids.encode()))


def test_a_body_s_values_are_counted_before_they_are_made(monkeypatch):
    def parse(value):
        return bodies.parse_object(bytearray(json.dumps({"field": value}).encode()))["field"]

    for name, limit in (("_SLICE_BYTES", 16), ("MAX_PARTS", 50), ("MAX_VALUES", 100)):
        monkeypatch.setattr(bodies, name, limit)
    for value in ([[]] * 51 + ["a"], ["a"] * 51, dict.fromkeys(range(60), 1), [1.5] * 102):
        with pytest.raises(RequestError, match="which is the limit") as refusal:
            parse(value)
        assert refusal.value.status == 413
    assert parse('[{",:' * 500) == '[{",:' * 500
    ids = parse([1000] * 500)
    assert ids == [1000] * 500 and len(set(map(id, ids))) == 1


def test_packed_scores_read_as_a_list_does():
    scores, packed = [Score(-n / 7, n, [(n, -0.1)], [1]) for n in range(200)], ScoreList()
    packed.extend(scores)
    assert list(packed) == scores and packed[-1] == scores[-1] and packed[60:130] == scores[60:130]


def test_slow_grammars_take_turns_behind_which_no_other_waits(folder, monkeypatch):
    tried, finish = [], threading.Event()

    def try_out(self, grammar, seconds):
        if "slow" in grammar and seconds == constraints.COMPILE_SECONDS:
            tried.append(grammar)
            return finish.wait(60)
        return "slow" not in grammar

    def build(regex):
        params = SamplingParams(structured_outputs={"regex": regex})
        return builder.build(params, [0], None, "structured_outputs")

    monkeypatch.setattr(Vetter, "try_out", try_out)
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


def test_in_the_worker_a_slow_grammar_delays_no_other_and_is_dropped_with_its_request(monkeypatch):
    def submit(number, grammar):
        wanted = ConstraintSpec(grammar, None, slow=grammar != "quick")
        return Submit(Request(number, [0], 1, SamplingParams(), 0, [], constraint=wanted))

    def compile_grammar(self, grammar):
        compiled.append(grammar)
        return grammar == "quick" or finish.wait(60)

    compiled, finish = [], threading.Event()
    monkeypatch.setattr(GrammarCompiler, "compile", compile_grammar)
    monkeypatch.setattr(threading, "stack_size", lambda size: None)
    gate, (slow, dropped, quick) = (
        GrammarQueue(),
        map(submit, range(3), ["slow", "dropped", "quick"]),
    )
    ready = gate.admit([GrammarVocab([b"a"], [], [0]), slow, dropped, quick], idle=True)
    assert (ready or wait_for(lambda: gate.admit([], idle=True))) == [quick]
    assert gate.admit([Abort([1])], idle=True) == [Abort([1])]
    finish.set()
    assert wait_for(lambda: gate.admit([], idle=True)) == [slow] and not gate.busy
    assert sorted(compiled) == ["quick", "slow"]

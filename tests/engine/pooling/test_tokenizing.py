"""Pairs are joined and shortened as the tokenizer library does it, and memory is reserved."""

import itertools
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import processors

from stoker.contract.budget import Account, Budget, current_account
from stoker.contract.errors import RequestError
from stoker.contract.pooling import PoolingModel, PoolingParams
from stoker.engine.pooling.pairs import shorten_longest_first
from stoker.engine.pooling.tokenizing import InputOptions, Tokenizing
from stoker.engine.prepare.pooling import PoolingChecker
from stoker.tokenizer.pairs import find_pair_layout
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.tokenizer.windows import WINDOW, WindowedTokenizer
from support.checkpoints.tiny import END, START, write_tokenizer

SPECIAL = ("</s>", END), ("<s>", START)


@pytest.mark.parametrize(
    "processor",
    [processors.BertProcessing(*SPECIAL), processors.RobertaProcessing(*SPECIAL), None],
)
def test_pairs_equal_the_librarys(tmp_path, processor):
    write_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    if processor:
        backend.post_processor = processor
    layout = find_pair_layout(backend)
    for first, second, room in itertools.product(range(1, 7), range(1, 7), range(2, 9)):
        backend.enable_truncation(room + layout.num_special_tokens)
        wanted = backend.encode("a" * first, "b" * second)
        lengths = shorten_longest_first(first, second, max(0, first + second - room))
        assert layout.join([97] * lengths[0], [98] * lengths[1]) == (wanted.ids, wanted.type_ids)


def test_texts_of_any_length_keep_their_order_when_tokenised_together(tmp_path):
    write_tokenizer(tmp_path)
    texts = ["a", "b c" * (WINDOW // 4), "d e" * (WINDOW // 4), "f g" * WINDOW, "h"]
    found = WindowedTokenizer(Tokenizer(tmp_path)).encode_each(texts)
    assert list(found) == [list(text.encode()) for text in texts]


def test_a_row_for_each_token_counts_against_the_memory_budget():
    model = PoolingModel(tasks=("embed", "token_embed"), embedding_size=1024)
    checker = PoolingChecker(model, None, max_model_len=512)
    engine = SimpleNamespace(
        pooling_checker=checker, prompt_checker=SimpleNamespace(windows=None), capacity=checker
    )

    def reserve(task):
        spec = checker.check_params(PoolingParams(task=task))
        tokenizing = Tokenizing(engine, spec, InputOptions(), "input")
        account = Account(Budget(1 << 20))
        token = current_account.set(account)
        try:
            for _ in range(20):
                tokenizing.reserve(512)
        finally:
            current_account.reset(token)
        return account.kept_bytes

    assert 400_000 < reserve("embed") < 600_000
    with pytest.raises(RequestError, match="inputs and their results"):
        reserve("token_embed")

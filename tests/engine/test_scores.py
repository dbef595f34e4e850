"""The packed list in which the front keeps log-probabilities."""

from stoker.contract.messages import Score
from stoker.engine.scores import ScoreList


def test_packed_scores_read_as_a_list_does():
    scores, packed = [Score(-n / 7, n, [(n, -0.1)], [1]) for n in range(200)], ScoreList()
    packed.extend(scores)
    assert list(packed) == scores and packed[-1] == scores[-1] and packed[60:130] == scores[60:130]

"""Replaces a worker's drafts with ones that are right as often as a test wants."""

import random

from stoker.worker.speculation.pacing import Draft


def force_drafts(worker, replies, right):
    """Each guess is the token of `replies[id]` with the chance `right`. A network still runs."""
    chance, runner = random.Random(0), worker.runner

    def guesses(sequence):
        true = replies[sequence.request.id][sequence.generated :][:64]
        return [token if chance.random() < right else (token + 1) % 256 for token in true]

    runner._lookup.lead = lambda sequence: Draft(0, guesses(sequence))
    if network := runner._network:
        guess = network.guess
        network.guess = lambda *arguments: {each: guesses(each) for each in guess(*arguments)}

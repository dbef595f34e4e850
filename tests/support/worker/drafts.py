"""Replaces a worker's drafts with ones that are right as often as a test wants."""

import random

from stoker.worker.speculation.pacing import Draft
from stoker.worker.speculation.speculator import Speculator


def force_drafts(worker, replies, right):
    """Each guess is the token of `replies[id]` with the chance `right`. A network still runs."""
    chance = random.Random(0)
    (speculator,) = (hook for hook in worker.driver.hooks if isinstance(hook, Speculator))

    def guesses(sequence):
        true = replies[sequence.id][sequence.num_output_tokens :][:64]
        return [token if chance.random() < right else (token + 1) % 256 for token in true]

    speculator.ngrams.guess = lambda sequence: Draft(0, guesses(sequence))
    if network := speculator.network:
        guess = network.guess
        network.guess = lambda *arguments: {each: guesses(each) for each in guess(*arguments)}


def watch_command(worker, kind, watcher):
    """Calls `watcher(command, result)` after rank 0 has executed each command of this kind."""
    execute = worker.executor.execute

    def execute_and_tell(command):
        result = execute(command)
        if isinstance(command, kind):
            watcher(command, result)
        return result

    worker.executor.execute = execute_and_tell

"""A request waits in the worker while its grammar compiles, and no other waits with it."""

import threading

from stoker import SamplingParams
from stoker.contract.messages import Abort, ConstraintSpec, GrammarVocab, Request, Submit
from stoker.worker.intake import Intake
from stoker.worker.sampling.constraints import GrammarCompiler
from support.processes import wait_for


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
    queue, (slow, dropped, quick) = (
        Intake(),
        map(submit, range(3), ["slow", "dropped", "quick"]),
    )
    ready = queue.pass_on([GrammarVocab([b"a"], [], [0]), slow, dropped, quick], idle=True)
    assert (ready or wait_for(lambda: queue.pass_on([], idle=True))) == [quick]
    assert queue.pass_on([Abort([1])], idle=True) == [Abort([1])]
    finish.set()
    assert wait_for(lambda: queue.pass_on([], idle=True)) == [slow] and not queue.is_busy
    assert sorted(compiled) == ["quick", "slow"]


def test_a_request_waits_for_its_grammar_while_others_and_its_abort_go_on(monkeypatch):
    def submit(number, grammar):
        wanted = grammar and ConstraintSpec(grammar, None)
        return Submit(Request(number, [0], 1, SamplingParams(), 0, [], constraint=wanted))

    begun, compiled = threading.Event(), threading.Event()
    monkeypatch.setattr(
        GrammarCompiler, "compile", lambda self, grammar: begun.set() or compiled.wait(60)
    )
    monkeypatch.setattr(threading, "stack_size", lambda size: None)
    queue, slow, free = Intake(), submit(1, "slow"), submit(2, None)
    assert queue.pass_on([GrammarVocab([b"a"], [], [0]), slow, free], idle=True) == [free]
    assert begun.wait(60)
    assert queue.pass_on([Abort([1])], idle=False) == [Abort([1])] and queue.is_busy
    compiled.set()
    assert (
        wait_for(lambda: queue.pass_on([], idle=True)) == [slow, Abort([1])] and not queue.is_busy
    )

"""Ctrl-C in `LLM`, and closing it while it is in use."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker import LLM, SamplingParams
from support.files import PROGRAMS
from support.marks import full
from support.processes import is_running, wait_for


@pytest.mark.parametrize("count", [20, full(500)])
def test_interrupts_at_random_moments_leave_it_answering_and_it_exits(tiny, count):
    command = [sys.executable, PROGRAMS / "interrupt_llm.py", tiny, str(count)]
    options = {"capture_output": True, "text": True, "timeout": 60 + count}
    done = subprocess.run(command, start_new_session=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    # The program itself kills the worker once in a hundred rounds.
    assert done.stderr.count("Worker crash") == len(range(10, count, 100))
    started = list(map(int, done.stdout.split()))
    assert started and not any(map(is_running, started))


def test_asyncio_is_imported_where_no_interrupt_can_leave_it_broken(tiny):
    program = (
        "import sys, threading\n"
        "def note(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'asyncio.base_events':\n"
        "        print(threading.current_thread() is threading.main_thread())\n"
        "sys.addaudithook(note)\n"
        "from stoker import LLM\n"
        "LLM(sys.argv[1], max_model_len=64)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny], text=True) == "False\n"


def test_closing_ends_the_calls_of_other_threads(tiny):
    endless = SamplingParams(n=64, max_tokens=None, ignore_eos=True)
    with ThreadPoolExecutor(2) as pool, LLM(tiny, max_model_len=30000) as llm:
        calls = [pool.submit(llm.generate, "a", endless, use_tqdm=False) for _ in range(2)]
        wait_for(lambda: llm._engine.live)
    for call in (calls[0].result, calls[1].result, lambda: llm.generate("a")):
        with pytest.raises(RuntimeError, match="it was shut down"):
            call()

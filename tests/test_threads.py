import threading

from rlstash.threads import spawn


def test_a_task_is_let_go_before_it_counts_as_done():
    """Whoever waits for it may exit at once, and freeing a tensor in a daemon thread then aborts the process."""
    go, freed, seen = threading.Event(), threading.Event(), []

    class Task:
        def __call__(self):
            go.wait()

        def __del__(self):
            seen.append(future.done())
            freed.set()

    future = spawn(Task())
    go.set()
    assert freed.wait(30)
    assert seen == [False]

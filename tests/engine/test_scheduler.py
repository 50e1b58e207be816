from hypothesis import given, settings
from hypothesis import strategies as st

from plait.engine.scheduler import SHARED_STEP_ROWS, Scheduler, Task
from plait.memory.prefix import token_keys


class Bench:
    """A scheduler over a memory of plain lists, in which copied rows count once."""

    snapshots = 0

    def __init__(self, size=10_000, micro_batch=512, max_running=8, spare=4):
        self.size, self.micro_batch, self.sequences = size, micro_batch, max_running + spare
        self.rows = {}  # for each sequence, (serial number, token) pairs
        self.computed = 0
        self.wanted = {}
        self.scheduler = Scheduler(self, max_running)

    def fits(self, rows, snapshots=0):
        return len(set().union(*self.rows.values())) + sum(rows.values()) <= self.size

    def cut_point(self, seq, rows):
        return min(rows, len(self.rows.get(seq, ())))

    def copy(self, source, target, end):
        self.rows[target] = self.rows[source][:end]

    def remove(self, seq):
        self.rows.pop(seq, None)

    def add(self, prompt, outputs):
        task = Task(token_keys(list(prompt)))
        self.wanted[task] = outputs
        self.scheduler.add(task)
        return task

    def cancel(self, task):
        self.scheduler.remove(task)
        del self.wanted[task]

    def step(self):
        chunks = self.scheduler.plan()
        assert bool(chunks) == bool(self.wanted)
        assert self.fits({task.seq: rows for task, rows in chunks})
        assert sum(rows for _, rows in chunks if rows > 1) <= self.micro_batch
        assert len({task.seq for task, _ in chunks}) == len(chunks)
        for task, rows in chunks:
            assert 0 < rows <= task.pending and 0 <= task.seq < self.sequences
            keys, held = task.keys().tolist(), self.rows.setdefault(task.seq, [])
            assert [token for _, token in held] == keys[: task.stored]
            held += enumerate(keys[task.stored : task.stored + rows], self.computed)
            self.computed += rows
            task.stored += rows
            if not task.pending:
                task.output.append(sum(keys) % 3)
                if len(task.output) == self.wanted[task] or task.stored == self.size:
                    self.cancel(task)
        return dict(chunks)

    def finish(self):
        before = self.computed
        for _ in range(20_000):
            if not self.step():
                return self.computed - before
        raise AssertionError("the tasks never finished")


runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30)), min_size=1, max_size=3)
actions = st.tuples(runs, st.integers(1, 100), st.integers(0, 12), st.none() | st.integers(0, 20))


@settings(derandomize=True, max_examples=120, deadline=None)
@given(st.integers(90, 300), st.integers(1, 80), st.integers(1, 6), st.integers(1, 3), st.lists(actions, max_size=12))
def test_every_task_finishes_on_the_right_rows_within_memory(size, micro_batch, max_running, spare, script):
    bench, expected = Bench(size, micro_batch, max_running, spare), {}
    for prompt_runs, outputs, steps, victim in script:
        prompt = [token for token, count in prompt_runs for _ in range(count)]
        expected[bench.add(prompt, outputs)] = min(outputs, size + 1 - len(prompt))
        for _ in range(steps):
            bench.step()
            assert len(bench.scheduler.running) <= max_running
        if victim is not None and victim < len(bench.wanted):
            task = list(bench.wanted)[victim]
            bench.cancel(task)
            del expected[task]
    bench.finish()
    assert {task: len(task.output) for task in expected} == expected
    # Nothing is held that cannot be evicted.
    bench.add([7] * size, 1)
    assert bench.finish() == size


def test_a_lone_prompt_gets_whole_micro_batches():
    bench = Bench()
    task = bench.add(range(1100), 2)
    assert [bench.step()[task] for _ in range(4)] == [512, 512, 76, 1]


def test_a_gpu_reads_more_of_a_prompt_beside_an_answer():
    bench = Bench(micro_batch=2048)
    bench.scheduler = Scheduler(bench, 8, accelerated=True)
    talker = bench.add([1, 2], 100)
    bench.step()
    long = bench.add(range(10, 3000), 1)
    assert bench.step() == {talker: 1, long: 512}


def test_a_long_prompt_stalls_neither_an_answer_nor_a_short_prompt():
    bench = Bench()
    talker = bench.add([1, 2], 100)
    bench.step()
    long = bench.add(range(10, 3000), 1)
    assert bench.step() == {talker: 1, long: SHARED_STEP_ROWS}
    short = bench.add([5] * 20, 1)
    assert bench.step() == {talker: 1, short: 20, long: SHARED_STEP_ROWS - 20}


def test_tasks_that_arrive_together_read_a_common_prefix_once():
    bench = Bench()
    for ending in [1], [1], [2, 2], [3, 3]:
        bench.add([9] * 700 + ending, 1)
    assert bench.finish() == 700 + 1 + 1 + 2 + 2


def test_sharing_lets_more_run_than_would_fit_apart():
    bench = Bench(size=1000)
    for _ in range(4):
        bench.add([9] * 700, 10)
    assert max(len(bench.step()) for _ in range(4)) == 4


def test_the_least_recently_used_entry_is_evicted():
    bench = Bench(size=250)

    def cost(token):
        bench.add([token] * 100, 1)
        return bench.finish()

    assert [cost(token) for token in (1, 2, 1, 3, 1, 2)] == [100, 100, 1, 100, 1, 100]


def test_the_newest_is_paused_and_each_may_use_the_whole_memory():
    bench = Bench(size=200)
    first, second = bench.add([1] * 10, 500), bench.add([2] * 10, 500)
    while not bench.scheduler.pauses:
        bench.step()
    assert list(bench.scheduler.waiting) == [second]
    bench.finish()
    assert (len(first.output), len(second.output), bench.scheduler.pauses) == (191, 191, 1)

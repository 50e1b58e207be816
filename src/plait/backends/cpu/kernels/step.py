"""The native loop that runs a program on every thread.

A program is int64 words: the number of stages, then each stage as (words to the next stage, the register that
counts its work, its items for each count, its calls), followed by its calls. A call is (words to the next call,
the kernel's address, its first item and its last for each count, then the registers of its arguments).

A stage's items are cut into a share for each thread, which is then one stream of weights. A thread claims items from
its own share and then from the others', and a stage is over when all its items are reported as done. So nobody waits
for a thread that holds no work: one that is asleep or descheduled just joins late.
"""

from collections.abc import Callable, Iterator

from llvmlite import ir

from plait.backends.cpu.isa import host_machine
from plait.backends.cpu.kernel import Int, Kernel, Words
from plait.backends.cpu.simd import Pointer, Value, call, i32, i64

# Words of the control block. Those that change often have a cache line each. The epoch is odd during a step.
EPOCH, PROGRAM, REGISTERS, THREADS, YIELD, DISMISSED = range(6)
LINE = 16
# Each share has a line from CLAIMED on.
INSIDE, DONE, CLAIMED = LINE, 2 * LINE, 3 * LINE
# A waiting thread offers its core after this many pauses, some tens of microseconds.
_PAUSES = 1024
# Between steps it spins for this many, a few milliseconds, before it goes to sleep.
_PATIENCE = 128 * _PAUSES


def lead(k: Kernel, control: Words, program: Int, registers: Int) -> None:
    """Open a step, work on it, and return once no other thread is still reading the program."""
    control[PROGRAM], control[REGISTERS], control[DONE] = program, registers, 0
    for share in k.range(control[THREADS]):
        control[share * LINE + CLAIMED] = 0
    (control + EPOCH).atomic_add(1)
    _work(k, control)
    (control + EPOCH).atomic_add(1)
    _wait(k, control, lambda _: (control + INSIDE).atomic_load() > 0)


def follow(k: Kernel, control: Words) -> None:
    """Join each step that opens, until none has for a while or the team is dismissed."""
    joined, epoch, fresh = k.variable(0), k.variable(0), k.variable(1)

    def idle(pauses: Value) -> Value:
        epoch.set((control + EPOCH).atomic_load())
        fresh.set(epoch & epoch.differs(joined).to(i64))
        return fresh.equals(0) & (pauses < _PATIENCE) & (control + DISMISSED).atomic_load().equals(0)

    with k.repeat(lambda: fresh.equals(1)):
        _wait(k, control, idle)
        with k.when(fresh.equals(1)):
            joined.set(epoch)
            (control + INSIDE).atomic_add(1)
            # The step may have closed since we looked; if not, its leader now waits for us.
            with k.when((control + EPOCH).atomic_load().equals(epoch)):
                _work(k, control)
            (control + INSIDE).atomic_add(-1)


def _work(k: Kernel, control: Pointer) -> None:
    program, registers = Pointer.at(control[PROGRAM], i64), Pointer.at(control[REGISTERS], i64)
    place, begin = k.variable(1), k.variable(0)
    for _ in k.range(program[0]):
        stage = program + place
        begin.set(_run_stage(k, control, stage, registers, begin))
        place += stage[0]


def _run_stage(k: Kernel, control: Pointer, stage: Pointer, registers: Pointer, begin: Value) -> Value:
    """Its items are numbered from `begin`, and the next stage's from the result."""
    count, threads = registers[stage[1]], control[THREADS]
    items = count * stage[2]
    end, share = begin + items, ((items + threads - 1) // threads).max(1)
    shares, visited = (items + share - 1) // share, k.variable(0)

    def unfinished(*_: Value) -> Value:
        return (control + DONE).atomic_load() < end

    with k.repeat(lambda: (visited < shares) & unfinished()):
        number, done = (k.thread + visited) % shares, k.variable(0)
        first = begin + number * share
        for item in _claims(k, control + CLAIMED + number * LINE, first, (first + share).min(end)):
            _run_item(k, stage, registers, count, item - begin)
            done += 1
        with k.when(done > 0):
            (control + DONE).atomic_add(done)
        visited += 1
    _wait(k, control, unfinished)
    return end


def _claims(k: Kernel, counter: Pointer, first: Value, end: Value) -> Iterator[Value]:
    """The items of a share that this thread gets. Items are numbered through the step, so a counter only rises."""
    seen = k.variable(0)

    def unclaimed() -> Value:
        seen.set(counter.atomic_load())
        return seen.max(first) < end

    with k.repeat(unclaimed):
        # Claims shrink, so that threads finish together.
        start = seen.max(first)
        stop = start + ((end - start) >> 2).max(1)
        with k.when(counter.atomic_replace(seen, stop)):
            yield from k.range(start, stop)


def _run_item(k: Kernel, stage: Pointer, registers: Pointer, count: Value, item: Value) -> None:
    place = k.variable(4)
    for _ in k.range(stage[3]):
        entry = stage + place
        with k.when((item >= entry[2] * count) & (item < entry[3] * count)):
            k.call(entry[1], entry + 4, registers, item - entry[2] * count, k.thread)
        place += entry[0]


def _wait(k: Kernel, control: Pointer, waiting: Callable[..., Value]) -> None:
    pauses = k.variable(0)
    with k.repeat(lambda: waiting(pauses)):
        machine = k.isa.machine or host_machine()
        if machine == "x86_64":
            call(k.builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif machine == "aarch64":
            call(k.builder, "llvm.aarch64.isb", ir.VoidType(), k.constant(15, i32).ir)
        pauses += 1
        with k.when((pauses % _PAUSES).equals(0)):
            k.call(control[YIELD])

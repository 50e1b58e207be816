import threading

import pytest

import plait


@pytest.fixture
def load(tiny, request):
    """Loads tiny models, and closes them after the test."""
    models = []
    # Guesses depend on the clock, so a test that counts rows or steps has none unless it asks.
    usual = {"speculate": False} if "steps" in request.fixturenames else {}

    def load(name="llama", **settings):
        models.append(plait.load(tiny(name).folder, **usual | settings))
        return models[-1]

    yield load
    for model in models:
        model.close()


@pytest.fixture
def model(load):
    return load()


class Steps:
    """Records each step's rows by sequence, and lets a test hold the engine before any step."""

    def __init__(self, monkeypatch):
        self.rows = []
        self.after = lambda batch, result: None
        self._allowed = None
        self._held = False
        self._change = threading.Condition()
        decode = plait.Context.decode

        def watched(context, batch, **options):
            with self._change:
                self._held = True
                self._change.notify_all()
                assert self._change.wait_for(lambda: self._allowed != 0, 60)
                self._held = False
                self._allowed = self._allowed and self._allowed - 1
            self.before(batch)
            result = decode(context, batch, **options)
            self.rows.append([span.rows for span in batch.spans])
            self.after(batch, result)
            return result

        monkeypatch.setattr(plait.Context, "decode", watched)

    def before(self, batch):
        pass

    def allow(self, count):
        """Let that many more steps start, or any number for None."""
        with self._change:
            self._allowed = count
            self._change.notify_all()

    def wait_until_held(self):
        with self._change:
            assert self._change.wait_for(lambda: self._held and self._allowed == 0, 60)

    @property
    def total(self):
        return sum(map(sum, self.rows))


@pytest.fixture
def steps(monkeypatch, load):
    watcher = Steps(monkeypatch)
    yield watcher
    watcher.allow(None)

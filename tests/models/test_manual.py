from tests.models import manual


def test_the_table_of_families_is_current():
    assert manual.PAGE.read_text(encoding="utf-8") == manual.current(), "run python -m tests.models.manual"

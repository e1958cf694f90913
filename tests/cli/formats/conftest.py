import pytest


@pytest.fixture
def assert_holds(stepwatch, write_log):
    """Checks that a log has exactly these rows, and returns what was said on the side."""

    def check(path, rows, *options):
        expected = write_log("expected/.rows.jsonl", rows)
        code, out, err = stepwatch("compare", path, expected, "--rtol=0", "--include=*", *options)
        assert code == 0, out + err
        return err

    return check


@pytest.fixture
def refusal(stepwatch):
    """Returns why `check` won't take a log."""

    def run(path):
        code, out, err = stepwatch("check", path)
        assert (code, out) == (2, "")
        return err

    return run

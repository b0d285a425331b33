import pytest

from openvlharness.base.concurrency import backoff, file_lock
from openvlharness.base.errors import InputError, UnavailableError


@pytest.mark.parametrize(("retry", "seconds"), [(1, 0.5), (2, 1), (4, 4), (5, 5), (10_000, 5)])
def test_backoff_doubles_up_to_the_maximum(retry, seconds):
    assert 0.75 * seconds <= backoff(retry, 0.5, 5) <= seconds


@pytest.mark.parametrize(
    ("on_timeout", "raised"), [(None, UnavailableError), (InputError("busy"), InputError)]
)
def test_file_lock_times_out_while_held(tmp_path, on_timeout, raised):
    path = tmp_path / "new" / "lock"
    with file_lock(path, 0), pytest.raises(raised), file_lock(path, 0.05, on_timeout):
        pass
    with file_lock(path, 0):
        assert path.exists()

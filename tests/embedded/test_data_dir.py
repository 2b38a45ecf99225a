import os

import pytest

from sidecar.embedded.data_dir import lock_data_dir
from sidecar.model import UserError


def test_one_holder_at_a_time(tmp_path):
    """A second holder is told who has the folder and what to do, and gets it once the first lets go."""
    folder = tmp_path / "a" / "b"
    with lock_data_dir(folder):
        assert folder.stat().st_mode & 0o777 == 0o700
        with pytest.raises(UserError, match=rf"pid {os.getpid()}\).*server.data_dir"), lock_data_dir(folder):
            pass
    with lock_data_dir(folder):
        assert (folder / "format").read_text() == "1\n"


def test_newer_format_is_refused(tmp_path):
    """A folder from a newer sidecar is refused and keeps its mark."""
    (tmp_path / "format").write_text("2\n")
    with pytest.raises(UserError, match=r"format '2'.*newer sidecar"), lock_data_dir(tmp_path):
        pass
    assert (tmp_path / "format").read_text() == "2\n"


def test_unusable_path(tmp_path):
    """A path that cannot be a folder is the user's mistake, named as such."""
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot use the data folder"), lock_data_dir(tmp_path / "file"):
        pass


def test_holders_errors_pass(tmp_path):
    """An OSError of the holder's own is not blamed on the folder."""
    with pytest.raises(ConnectionError), lock_data_dir(tmp_path):
        raise ConnectionError

import pytest

from pairing.files import atomic_write


def test_a_reader_sees_the_old_file_until_the_new_one_is_whole(tmp_path):
    (path := tmp_path / "result.json").write_text("old")
    with atomic_write(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old" and list(tmp_path.glob("*.json")) == [path]
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "result.json").write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert path.read_text() == "old"

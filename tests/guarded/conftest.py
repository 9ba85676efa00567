import pytest


@pytest.fixture(autouse=True)
def run_folders_go_to_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

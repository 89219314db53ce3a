import pytest


@pytest.mark.parametrize(("name", "message"), [("", "is a folder"), ("no/file", "no folder")])
def test_a_place_that_cannot_hold_the_file_is_named(command, tmp_path, name, message):
    code, _, errors = command("learned", "save", tmp_path / name)
    assert code == 1
    assert message in errors

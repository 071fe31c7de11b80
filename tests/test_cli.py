import h5py
import pytest

from foretest.cli import main
from tissues import run


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    # Has pytest restore the level that the command sets.
    caplog.set_level("NOTSET", "foretest")


def test_example(tmp_path, capsys):
    assert main(["spatial", "--example", "--top", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum("True" in line for line in lines) == 3
    assert (tmp_path / "example_svg.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_is_tested_and_left_alone(example, tmp_path, capsys):
    example.write_h5ad("mine.h5ad")
    saved = (tmp_path / "mine.h5ad").read_bytes()
    assert main(["spatial", "mine.h5ad", "--covariates", "layer", "--top", "1", "--figure", "maps.pdf"]) == 0
    assert f"{run(example, covariates='layer')['neglog10p'].idxmax()} " in capsys.readouterr().out
    assert (tmp_path / "maps.pdf").exists()
    assert (tmp_path / "mine.h5ad").read_bytes() == saved


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.h5ad"], "no file absent.h5ad"),
        (["foreign.h5ad"], "cannot be read as h5ad"),
        (["mine.h5ad", "--layer", "counts"], "layer='counts' is not in"),
        (["mine.h5ad", "--figure", "absent/maps.png"], "folder absent does not exist"),
        (["mine.h5ad", "--figure", "mine.h5ad"], "h5ad"),
    ],
)
def test_errors_are_one_line(plain, tmp_path, capsys, arguments, message):
    plain.write_h5ad("mine.h5ad")
    saved = (tmp_path / "mine.h5ad").read_bytes()
    with h5py.File("foreign.h5ad", "w") as file:
        file["matrix"] = [1]
    assert main(["spatial", *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "mine.h5ad").read_bytes() == saved

"""What reaches a build. Unlike the other tests here, this needs no Docker."""

from tests.images.conftest import ROOT


def test_every_file_of_the_package_is_let_through():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    allowed = {path for line in lines if line.startswith("!") for path in ROOT.glob(line.removeprefix("!"))}
    files = {path for path in (ROOT / "pipeline/draftpod").rglob("[!.]*.*") if "__pycache__" not in path.parts}
    assert files and files <= allowed

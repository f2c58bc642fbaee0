"""Badges and set-up cells come from the git remote."""

import re
import subprocess

import links
import pytest

ADDRESSES = re.compile(r"github\.com|mybinder\.org|colab\.research")


def test_all_files_are_written_for_one_repository():
    """Not for this clone's remote, which may be a fork."""
    found = re.search(r"mybinder.org/v2/gh/(.*?)/main", (links.ROOT / "README.md").read_text())
    for path, content in links.rewritten(found[1] if found else "").items():
        assert path.read_text("utf-8") == content, f"run tools/links.py for {path.name}"
        assert '"id": "set-up"' in content or path.suffix == ".md"


def test_without_an_address_nothing_points_at_one():
    files = links.rewritten("")
    assert not [path for path, content in files.items() if ADDRESSES.search(content)]
    assert all("files.upload()" in text for path, text in files.items() if path.suffix == ".ipynb")


def test_with_an_address_every_file_has_its_badges():
    for path, content in links.rewritten("OWNER/NAME").items():
        assert "mybinder.org/v2/gh/OWNER/NAME/main" in content
        if path.suffix == ".ipynb":
            assert f"github/OWNER/NAME/blob/main/notebooks/{path.name}" in content
            assert "git+https://github.com/OWNER/NAME" in content and "upload" not in content


@pytest.mark.parametrize(
    ("remotes", "name"),
    [
        ({}, ""),
        ({"origin": "../elsewhere"}, ""),
        ({"origin": "https://notgithub.com/OWNER/NAME"}, ""),
        ({"origin": "https://github.com/OWNER/NAME/"}, "OWNER/NAME"),
        ({"upstream": "git@github.com:OWNER/NAME.git"}, "OWNER/NAME"),
        ({"origin": "https://user:token@github.com/OWNER/NAME.git"}, "OWNER/NAME"),
        ({"fork": "git@github.com:A/B", "origin": "ssh://git@github.com/OWNER/NAME"}, "OWNER/NAME"),
    ],
)
def test_the_repository_is_read_from_the_remote(tmp_path, remotes, name):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    for remote in remotes.items():
        subprocess.run(["git", "remote", "add", *remote], cwd=tmp_path, check=True)
    assert links.read_repository(tmp_path) == name

"""Badges and set-up cells come from one setting."""

import re
import shutil

import links
import pytest

ADDRESSES = re.compile(r"github\.com|mybinder\.org|colab\.research")


def test_the_files_are_as_the_setting_would_write_them():
    for path, content in links.rewritten().items():
        assert path.read_text("utf-8") == content, f"run tools/links.py for {path.name}"
        assert '"id": "set-up"' in content or path.suffix == ".md"


def with_setting(folder, value):
    shutil.copy(links.ROOT / "README.md", folder)
    shutil.copytree(links.ROOT / "notebooks", folder / "notebooks")
    (folder / "pyproject.toml").write_text(f'repository = "{value}"\n')
    return links.rewritten(folder)


def test_without_an_address_nothing_points_at_one(tmp_path):
    files = with_setting(tmp_path, "")
    assert not [path for path, content in files.items() if ADDRESSES.search(content)]
    assert all("files.upload()" in text for path, text in files.items() if path.suffix == ".ipynb")


def test_with_an_address_every_file_has_its_badges(tmp_path):
    for path, content in with_setting(tmp_path, "OWNER/NAME").items():
        assert "mybinder.org/v2/gh/OWNER/NAME/main" in content
        if path.suffix == ".ipynb":
            assert f"github/OWNER/NAME/blob/main/notebooks/{path.name}" in content
            assert "git+https://github.com/OWNER/NAME" in content and "upload" not in content


def test_a_setting_that_is_no_repository_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="owner/name"):
        with_setting(tmp_path, "https://example.org/a b")

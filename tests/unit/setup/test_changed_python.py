"""A virtual environment stops working when its Python is removed, or gets a new minor version."""

import os
import subprocess
from pathlib import Path

import pytest

from llamasup.setup.release import still_runs

VENV_SCRIPT = Path(__file__).parents[3] / "scripts/venv.sh"
# Like the real one, it keeps a link to a Python that is already in the environment. Its pip records each install.
FAKE_PYTHON = """\
#!/bin/sh -e
[ "$1 $2" = "-m venv" ] || exit 0
mkdir -p "$3/bin"
[ -L "$3/bin/python" ] || ln -s "$0" "$3/bin/python"
printf '#!/bin/sh\\necho install >> installs\\n' > "$3/bin/pip"
chmod +x "$3/bin/pip"
"""
BROKEN = pytest.mark.parametrize("script", ["#!/gone/python\n", "#!/bin/sh\nexit 1\n"], ids=["gone", "new version"])


def write_program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


def installs_so_far(checkout, python):
    """Prepares the checkout's .venv with this Python, and returns how often pip has ever run there."""
    command = ["bash", "-ec", 'source "$0"; checkout_venv demo', VENV_SCRIPT]
    subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHON": str(python)}, check=True)
    return len((checkout / "installs").read_text().splitlines())


@BROKEN
def test_a_release_whose_python_has_changed_is_no_way_back(tmp_path, script):
    write_program(tmp_path / "bin/llamasup", "#!/bin/sh\n")
    assert still_runs(tmp_path)
    write_program(tmp_path / "bin/llamasup", script)
    assert not still_runs(tmp_path)


@BROKEN
def test_a_checkouts_environment_is_made_again_only_once_its_python_has_changed(tmp_path, script):
    (tmp_path / "pyproject.toml").touch()
    old = write_program(tmp_path / "old-python", FAKE_PYTHON)
    new = write_program(tmp_path / "new-python", FAKE_PYTHON)
    assert installs_so_far(tmp_path, old) == 1
    assert installs_so_far(tmp_path, new) == 1
    write_program(old, script)
    assert installs_so_far(tmp_path, new) == 2
    assert (tmp_path / ".venv/bin/python").readlink() == new

"""Says where an installation keeps its files: for the whole system, or for one user."""

from dataclasses import dataclass
from pathlib import Path

from llamasup.config import locations
from llamasup.setup import systemctl

# In a checkout, these two are links to folders at the top of the repository. A wheel holds copies.
SHIPPED_UNITS = Path(__file__).with_name("units")
SHIPPED_PRESETS = Path(__file__).with_name("presets")
SYSTEM_CACHE = Path("/var/cache/llamasup")


@dataclass(frozen=True)
class Layout:
    is_system: bool
    prefix: Path  # must match `prefix` in install.sh
    command: Path
    config: Path
    state: Path
    units: Path
    completions: dict[str, Path]  # by shell

    @property
    def releases(self) -> Path:
        """Returns the folder that holds one virtual environment for each run of install.sh.

        A virtual environment cannot be moved, so the symbolic link `current` points to the active one.
        """
        return self.prefix / "releases"

    @property
    def current(self) -> Path:
        return self.prefix / "current"

    @property
    def credentials(self) -> Path:
        return self.config.with_name("credentials")

    @property
    def manager(self) -> systemctl.Manager:
        return systemctl.SYSTEM if self.is_system else systemctl.USER


def system_layout() -> Layout:
    share = Path("/usr/local/share")
    return Layout(
        is_system=True,
        prefix=Path("/opt/llamasup"),
        command=Path("/usr/local/bin/llamasup"),
        config=locations.SYSTEM_CONFIG,
        state=locations.SYSTEM_STATE,
        units=Path("/etc/systemd/system"),
        completions=_completions(share),
    )


def user_layout() -> Layout:
    share = locations.xdg_folder("XDG_DATA_HOME", ".local/share")
    return Layout(
        is_system=False,
        prefix=share / "llamasup",
        command=Path.home() / ".local/bin/llamasup",
        config=locations.user_config(),
        state=locations.default_state_dir(),
        units=locations.xdg_folder("XDG_CONFIG_HOME", ".config") / "systemd/user",
        completions=_completions(share),
    )


def _completions(share: Path) -> dict[str, Path]:
    return {
        "bash": share / "bash-completion/completions/llamasup",
        "zsh": share / "zsh/site-functions/_llamasup",
        "fish": share / "fish/vendor_completions.d/llamasup.fish",
    }

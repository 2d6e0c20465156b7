#!/usr/bin/env bash
# Makes a virtual environment from this checkout. All else is done by `llamasup init`, run from there.
set -euo pipefail
checkout=$(dirname "$(readlink -f "$0")")
# shellcheck source=scripts/venv.sh
source "$checkout/scripts/venv.sh"

usage() {
    cat <<'END'
usage: sudo ./install.sh [OPTION...]     install or upgrade the system service
       ./install.sh --user [OPTION...]   the same for this user alone, with no root
       ./install.sh --demo [--port N]    run from this checkout, on small real models

  --dry-run            say what would be done, and change nothing
  --uninstall          remove it; models, config and batches stay
  --run-as USER        the service's user (default: as before, or whoever called sudo)
  --switch             disable the hand-made llama units, and start llamasup in their place
  --json               report as JSON

For a first config: --fleet, --listen ADDR, --allow-anonymous, --llama-server PATH, --from-unit NAME, --no-takeover.
docs/install.md explains each.
END
}
die() { echo "install.sh: $2" >&2; exit "$1"; }

if [[ ${1:-} == --demo ]]; then
    cd "$checkout"
    checkout_venv demo
    exec .venv/bin/python -m llamasup.demo "${@:2}"
fi

options=("$@") prefix=/opt/llamasup per_user='' dry_run='' uninstall=''
while (($#)); do
    case $1 in
    --user) per_user=1 prefix=${XDG_DATA_HOME:-$HOME/.local/share}/llamasup ;;
    --dry-run) dry_run=1 ;;
    --uninstall) uninstall=1 ;;
    --run-as | --listen | --llama-server | --from-unit) (($# > 1)) || die 2 "$1 needs a value"; shift ;;
    --run-as=* | --listen=* | --llama-server=* | --from-unit=*) ;;
    --switch | --json | --fleet | --allow-anonymous | --no-takeover) ;;
    -h | --help) usage; exit ;;
    *) usage >&2; die 2 "unknown option $1" ;;
    esac
    shift
done
[[ $per_user || $EUID == 0 ]] || die 2 "a system install needs root. Use sudo, or --user to install for yourself."
umask 022

# The installed command no longer runs once the system's Python has a new minor version. A fresh one then removes it.
if [[ $uninstall ]] && "$prefix/current/bin/llamasup" --version &>/dev/null; then
    exec "$prefix/current/bin/llamasup" init "${options[@]}"
fi

if [[ $dry_run || $uninstall ]]; then
    # These run from the scratch folder, so it goes beside the install. TMPDIR may be noexec, or closed to other users.
    parent=$(dirname "$prefix")
    until [[ -d $parent ]]; do parent=$(dirname "$parent"); done
    scratch=$(mktemp -d "$parent/llamasup-scratch.XXXXXX")
else
    scratch=$(mktemp -d)
fi
release=$prefix/releases/$(date -u +%Y%m%d-%H%M%S)-$$
clean_up() { # a release that did not become the current one has failed
    rm -rf "$scratch"
    [[ $prefix/current -ef $release ]] || rm -rf "$release"
    [[ $dry_run ]] || rmdir "$prefix/releases" "$prefix" 2>/dev/null || true
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM # which waits until `llamasup init` has undone its work

if [[ $dry_run || $uninstall ]]; then
    venv=$scratch/venv
    chmod 755 "$scratch" # parts of it run as the service's user
else
    venv=$release
    mkdir -p "$prefix/releases"
    exec 9<"$prefix"
    flock --nonblock 9 || die 1 "another install.sh is at work in $prefix"
fi
release_venv "$checkout" "$venv" "$scratch" || die 1 "the Python packages did not install, so nothing has changed"
[[ $uninstall ]] || options+=(--service --release "$release")
"$venv/bin/llamasup" init "${options[@]}"

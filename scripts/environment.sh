# Sourced by the other scripts. `use_environment FOLDER REQUIREMENT...` activates a virtual
# environment in the checkout, and first installs whatever it does not hold yet.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
TORCH="torch==2.13.0"

use_environment() {
    local folder="$ROOT/$1" python="${PYTHON:-python3}" stamp requirement
    shift
    if [ ! -x "$folder/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "opscope needs Python 3.10 or later, and '$python' is not that. Set PYTHON to one." >&2
            return 2
        fi
        echo "Creating $folder" >&2
        "$python" -m venv "$folder"
    fi
    # One at a time, so that a pinned framework is in place before a range could pick another.
    for requirement in "$@"; do
        stamp="$folder/.installed-$({ echo "$ROOT $requirement"; cat "$ROOT/pyproject.toml"; find "$ROOT/hooks" -name "*.c" -exec cat {} +; } | cksum | cut -d' ' -f1)"
        [ -e "$stamp" ] && continue
        echo "Installing $requirement" >&2
        case "$requirement" in
            .*) (cd "$ROOT" && "$folder/bin/python" -m pip install --quiet --editable "$requirement") ;;
            *) "$folder/bin/python" -m pip install --quiet "$requirement" ;;
        esac
        touch "$stamp"
    done
    export VIRTUAL_ENV="$folder" PATH="$folder/bin:$PATH"
}

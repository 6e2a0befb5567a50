#!/bin/sh
# Creates .venv from pinned versions, and gets the system packages that DeepSpeed compiles against if they are missing.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=$PWD/.venv
apt_state=$venv/apt

say() { echo "setup: $*" >&2; }
compiles() { echo "#include <$1>" | c++ -E -x c++ -I"$venv/include" -I"$2" - >/dev/null 2>&1; }
ask() { "$python" -c "import sys, sysconfig; print($1)"; }

# Without root, apt can still download packages, given package lists of its own.
own_apt() {
    program=$1 && shift
    "$program" -o Dir::State::Lists="$apt_state/lists" -o Dir::Cache="$apt_state/cache" "$@"
}

unpack() {
    say "not root, so unpacking $* into .venv"
    mkdir -p "$apt_state/lists/partial" "$apt_state/cache/archives/partial" "$venv/include" "$venv/lib"
    own_apt apt-get -qq update 2>/dev/null || true
    for package in "$@"; do
        # libaio's library is libaio1 or libaio1t64, depending on the release.
        library=$(own_apt apt-cache depends "$package" | sed -n 's/^ *Depends: \(libaio.*\)/\1/p')
        (cd "$apt_state" && own_apt apt-get -qq download "$package" $library)
    done
    for file in "$apt_state"/*.deb; do dpkg-deb --extract "$file" "$apt_state/root"; done
    [ ! -d "$apt_state/root/usr/include" ] || cp -R "$apt_state/root/usr/include/." "$venv/include"
    find "$apt_state/root" -name 'libaio.so.*' -exec cp -P {} "$venv/lib" \;
    for file in "$venv"/lib/libaio.so.*.*; do
        [ ! -f "$file" ] || ln -sf "${file##*/}" "$venv/lib/libaio.so"
    done
}

obtain() {
    command -v apt-get >/dev/null || { say "install your distribution's equivalent of $*, and run this again"; exit 1; }
    if [ "$(id -u)" = 0 ]; then
        say "installing $* with apt-get"
        apt-get -qq update && DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes -o DPkg::Lock::Timeout=600 "$@" >/dev/null
    else
        unpack "$@"
    fi
}

[ "$(ask 'sys.version_info >= (3, 10)')" = True ] || { say "needs Python 3.10 or newer: make PYTHON=python3.12"; exit 1; }
command -v c++ >/dev/null || { say "needs a C++ compiler: install g++"; exit 1; }
version=$(ask 'sysconfig.get_python_version()')
include=$(ask 'sysconfig.get_path("include")')

compiles libaio.h "$include" || obtain libaio-dev
compiles Python.h "$include" || compiles Python.h "$venv/include/python$version" || obtain "libpython$version-dev"

if [ ! -x "$venv/bin/pip" ]; then
    say "creating .venv"
    if "$python" -c 'import ensurepip' 2>/dev/null; then
        "$python" -m venv "$venv"
    else # Debian and Ubuntu ship Python without pip.
        obtain python3-pip-whl
        "$python" -m venv --without-pip "$venv"
        wheel=$(ls "$apt_state"/root/usr/share/python-wheels/pip-*.whl /usr/share/python-wheels/pip-*.whl 2>/dev/null | head -n 1)
        "$venv/bin/python" "$wheel/pip" install --quiet "$wheel"
    fi
fi

wanted=$(cat constraints.txt setup.cfg | cksum)
if [ "$wanted" != "$(cat "$venv/installed" 2>/dev/null)" ]; then
    say "installing torch, DeepSpeed and nvmebench into .venv, at the versions in constraints.txt"
    "$venv/bin/pip" install --quiet --constraint constraints.txt --editable .
    echo "$wanted" >"$venv/installed"
fi

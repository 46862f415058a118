#!/usr/bin/env bash
# Builds XGrammar's static library from its source archive, since no distribution
# packages it, and installs it under PREFIX. Needs cmake, ninja and python3-venv.
#
# Usage: scripts/install-xgrammar.sh [PREFIX]   (default /usr/local)
set -euo pipefail

version=0.2.8
sha256=8305646fd2b319d6c3003f51a1665e54cbbe9cba1fb636bc41d0b46434ccbb80
prefix=$(realpath -m "${1:-/usr/local}")
stamp=$prefix/include/xgrammar/kdtree-$version
licenses=$prefix/share/licenses/xgrammar

if [[ -e $stamp && -d $licenses ]]; then exit 0; fi
echo "Installing XGrammar $version in $prefix"
mkdir -p "$prefix"
sudo=
if [[ ! -w $prefix ]]; then sudo=sudo; fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 -m venv "$work/venv"
"$work/venv/bin/pip" download --quiet --no-deps --no-binary xgrammar --dest "$work" \
  --requirement <(echo "xgrammar==$version --hash=sha256:$sha256")
tar -xzf "$work/xgrammar-$version.tar.gz" -C "$work"

# An empty config.cmake lets the options below count. Its messages go to
# engine/grammar/library.cc, and its own -O3 and LTO would only slow the build.
mkdir "$work/build"
touch "$work/build/config.cmake"
cmake -S "$work/xgrammar-$version" -B "$work/build" -G Ninja --log-level=WARNING \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_INSTALL_LIBDIR=lib -DXGRAMMAR_BUILD_PYTHON_BINDINGS=OFF \
  -DCMAKE_CXX_FLAGS="-O2 -fno-lto -w -DNDEBUG -DXGRAMMAR_LOG_CUSTOMIZE=1"
cmake --build "$work/build" --parallel "$(nproc)"
$sudo cmake --install "$work/build" --prefix "$prefix" >/dev/null
# They must go wherever kdtree-server does, as must those of the headers that it bundles.
cd "$work/xgrammar-$version"
sed '/\*\//q' 3rdparty/picojson/picojson.h >LICENSE.picojson
cp 3rdparty/dlpack/LICENSE LICENSE.dlpack
$sudo install -D -m 644 -t "$licenses" LICENSE* NOTICE
$sudo touch "$stamp"

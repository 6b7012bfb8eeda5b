#!/bin/sh
# On Debian and its kin, installs what the tests lack: software Vulkan and OpenGL, a C compiler for a
# faulty driver, a sound server, a disassembler for other processors, a browser, and network namespaces; and any
# packages that it is given.
set -e
command -v apt-get > /dev/null || exit 0
missing=
for package in mesa-vulkan-drivers libvulkan1 libegl1 libgl1-mesa-dri gcc libc6-dev binutils-multiarch \
    pulseaudio pulseaudio-utils libasound2-plugins libportaudio2 chromium curl iproute2 "$@"; do
    dpkg-query --show --showformat '${Status}' "$package" 2> /dev/null | grep -q "ok installed" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
echo "Installing$missing"
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing > /dev/null

#!/usr/bin/env bash
# sysroot.sh FOLDER PACKAGE...: unpacks the arm64 builds of these packages, from this machine's apt sources. It needs no
# root, and changes nothing outside the folder.
set -euo pipefail
mkdir -p "$1"/apt/{lists/partial,debs}
folder=$(realpath "$1")
shift
if [[ $(cat "$folder/packages" 2>/dev/null) == "$*" ]]; then exit; fi

options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$folder/apt/lists"
  -o Dir::State::Status=/dev/null -o "Dir::Cache=$folder/apt" -o "APT::Sandbox::User=$(id -un)")
apt-get "${options[@]}" update
cd "$folder/apt/debs"
apt-get "${options[@]}" download "$@"
for package in *.deb; do dpkg-deb --extract "$package" "$folder"; done
rm -rf "$folder/apt"
echo "$*" >"$folder/packages"

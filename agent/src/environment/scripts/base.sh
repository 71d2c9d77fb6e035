# shellcheck shell=sh disable=SC2154
# Lays out a small root file system in $scratch/root: glibc, bash, the usual tools, and what wheels expect of a system.
step "Assembling the base image from conda packages"
case $(uname -m) in
x86_64) platform=linux-64 ;;
*) platform=linux-$(uname -m) ;;
esac
packages=$scratch/packages
create "$packages" --quiet --relocate-prefix /usr --channel "$TOOLS_CHANNEL" "sysroot_$platform=2.34" \
    bash ca-certificates coreutils findutils gawk grep gzip sed tar libgcc libgomp libstdcxx libzlib

mkdir -p "$scratch/root"
cd "$scratch/root" || exit
mkdir -p etc/ssl/certs root tmp usr/share var/tmp
chmod 1777 tmp var/tmp
mv "$packages/bin" "$packages/lib" "$packages/libexec" "$packages/ssl" usr/
mv "$packages/share/licenses" "$packages/share/terminfo" "$packages/share/zoneinfo" usr/share/
sysroot=$(echo "$packages"/*-conda-linux-gnu/sysroot)
mkdir -p usr/lib/locale
cp -PR "$sysroot"/lib64/*.so* usr/lib/
cp -R "$sysroot/usr/lib64/locale/C.utf8" usr/lib/locale/
rm -f usr/lib/*.a
ln -s usr/bin bin
ln -s usr/lib lib
ln -s usr/lib lib64
ln -s lib usr/lib64
ln -sf bash usr/bin/sh
ln -s /usr/ssl/cacert.pem etc/ssl/certs/ca-certificates.crt
echo 'root:x:0:0:root:/root:/bin/bash' >etc/passwd
echo 'root:x:0:' >etc/group
printf '%s\n' 'passwd: files' 'group: files' 'hosts: files dns' >etc/nsswitch.conf
printf '%s\n' 'ID=runyard' 'NAME="Runyard base"' >etc/os-release

#!/usr/bin/env bash
# Usage: host.sh NAME DISK SHARED PACKAGES
# The init process of a test host, in new network, mount, process and host-name namespaces. launch.py starts it.
set -euo pipefail
name=$1 disk=$2 shared=$3 packages=$4
[[ $$ == 1 ]] || { echo "host.sh must run as pid 1 in new namespaces" >&2; exit 2; }

# As on Debian and Ubuntu, the host name resolves to 127.0.1.1.
hostname "$name"
printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$name" >"$disk/hosts"
echo 'nameserver 127.0.0.1' >"$disk/resolv.conf"
# The user is root under another name and home, so that it can read the Python that runs the tests.
{ echo 'me:*:0:0::/srv/me:/bin/bash'; grep '^sshd:' /etc/passwd; } >"$disk/passwd"
for file in hosts resolv.conf passwd; do mount --bind "$disk/$file" "/etc/$file"; done

mkdir -p "$disk/tmp" "$disk/packages"
mount --bind "$disk" /srv
mount --bind "$packages" /srv/packages
mount -o remount,bind,ro /srv/packages
for directory in /mnt /run /dev/shm; do mount -t tmpfs tmpfs "$directory"; done
mkdir /mnt/shared /run/sshd
mount --bind "$shared" /mnt/shared
mount --bind /srv/tmp /tmp

ip link set lo up
ssh-keygen -q -t ed25519 -N '' -f /srv/host_key
/usr/sbin/sshd -f /dev/null -h /srv/host_key -o PasswordAuthentication=no -o StrictModes=no -E /srv/sshd.log
echo ready
# Bash remains the init process, since it reaps the processes that Ray's daemons orphan.
# If launch.py dies, stdin closes and the host terminates.
cat

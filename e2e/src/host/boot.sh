#!/usr/bin/env bash
# boot.sh SHARED COMMAND...  runs COMMAND as root on a throwaway copy of this machine, with processes of its own.
#
# What is written there goes to memory, except in /mnt, which is the folder SHARED. The checkout is out of sight,
# and the network is the caller's.
set -euo pipefail
if [ $$ != 1 ]; then
  exec unshare --mount --pid --uts --ipc --fork --kill-child "$0" "$@"
fi
here=$(dirname "$(realpath "$0")")
shared=$(realpath "$1")

# Opened while they are in sight.
exec 3<"$shared" 4<"$here/systemctl.sh"
mount -t tmpfs layers /run
mkdir /run/{upper,work,root}
mount -t overlay root -o lowerdir=/,upperdir=/run/upper,workdir=/run/work /run/root
cd /run/root
cat /etc/hosts >etc/hosts
mount --rbind /dev dev
mount -t proc proc proc
for empty in "$(realpath "$here/../../..")" /home /root /run /var/lib/apt/lists /etc/dpkg/dpkg.cfg.d /etc/apt/apt.conf.d; do
  [ ! -d ".$empty" ] || mount -t tmpfs -o mode=755 empty ".$empty"
done
mount -t tmpfs empty tmp
mount -t tmpfs empty dev/shm
mount --no-canonicalize --bind /proc/self/fd/3 mnt
mkdir run/old
pivot_root . run/old
umount --lazy /run/old

touch /run/throwaway
install /dev/stdin /usr/bin/systemctl <&4
exec 3<&- 4<&-
# Or each package would have the index of manual pages rebuilt.
rm -f /var/lib/man-db/auto-update
cd /root
exec env -i HOME=/root LANG=C.UTF-8 PATH=/usr/sbin:/usr/bin:/sbin:/bin "${@:2}"

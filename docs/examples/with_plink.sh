#!/usr/bin/env bash
# Runs a command through Limen with PuTTY 0.78 or later.
# Usage: with_plink.sh LOGIN@RESOURCE.CLUSTER.limen COMMAND
set -euo pipefail
cluster=${1%.limen} && cluster=${cluster##*.}
home=${LIMEN_HOME:-$HOME/.config/limen}
files=$home/clusters/$cluster

# PuTTY has its own formats for a key, and for the authorities that it trusts to certify hosts.
[ -e "$files/id_ed25519.ppk" ] || puttygen "$files/id_ed25519" -o "$files/id_ed25519.ppk"
export PUTTYSSHHOSTCAS=$files/putty-host-cas
rm -rf "$PUTTYSSHHOSTCAS" && mkdir "$PUTTYSSHHOSTCAS"
cat -n "$files/known_hosts" | while read -r number _ hosts _ key _; do
  printf 'PublicKey=%s\nValidity=%s\n' "$key" "$hosts" >"$PUTTYSSHHOSTCAS/$number"
done

# Without -batch, a proxy that showed a key of its own would only cause a prompt.
# Descriptor 3 carries the reason for a refusal past plink, which would hide it.
exec plink -batch -noagent -i "$files/id_ed25519.ppk" -cert "$files/id_ed25519-cert.pub" \
  -proxycmd "limen ssh-pipe --home '$home' -- '${1%@*}' %host 2>&3" "$@" 3>&2

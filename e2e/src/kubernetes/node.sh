#!/usr/bin/env bash
# A Kubernetes node with one image, until its input closes. It runs as process 1 of its own mount and process
# namespaces, in the fixture's folder, so all that it starts, mounts and writes goes when it does.
set -euo pipefail
kubelet=$1 port=$2
[ $$ = 1 ] || { echo "this must run in namespaces of its own" >&2 && exit 1; }

for folder in /run /var/lib /var/log; do mount -t tmpfs node "$folder"; done
# Control groups would outlive the node. Told that it is rootless, runc does without those that it cannot make.
findmnt --raw --noheadings --output TARGET --types cgroup,cgroup2 | xargs -rn1 mount -o remount,bind,ro
printf '#!/bin/sh\nexec runc --rootless=true "$@"\n' >/run/runc-without-cgroups
chmod +x /run/runc-without-cgroups
# The kubelet sets these for the whole machine, unless they seem to be set already.
for setting in vm/overcommit_memory:1 vm/panic_on_oom:0 kernel/panic:10 kernel/panic_on_oops:1 \
  kernel/keys/root_maxkeys:1000000 kernel/keys/root_maxbytes:25000000; do
  stand_in=$(mktemp -p /run)
  echo "${setting#*:}" >"$stand_in"
  mount --bind "$stand_in" "/proc/sys/${setting%:*}"
done

mkdir -p /run/image/root/{bin,tmp} /run/networks
(
  cd /run/image
  cp "$(command -v busybox)" root/bin/
  busybox --list | grep -vx busybox | xargs -I{} ln -s busybox root/bin/{}
  tar -cf layer.tar -C root .
  architecture=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  jq -n --arg architecture "$architecture" --arg layer "sha256:$(sha256sum <layer.tar | cut -d' ' -f1)" \
    '{os: "linux", $architecture, config: {Env: ["PATH=/bin"], Cmd: ["sleep", "1d"]},
      rootfs: {type: "layers", diff_ids: [$layer]}}' >config.json
  jq -n '[{RepoTags: ["localhost/box:1"], Config: "config.json", Layers: ["layer.tar"]}]' >manifest.json
  tar -cf image.tar manifest.json config.json layer.tar
)

# Pods share the tests' network, but a node is not ready until it has one of its own to offer.
jq -n '{cniVersion: "0.3.1", name: "loopback", type: "loopback"}' >/run/networks/loopback.conf
cat >/run/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/box:1"
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/run/networks" }
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "/run/runc-without-cgroups" }
END
containerd --config /run/containerd.toml --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $! && sleep 0.05; done
ctr --namespace k8s.io images import /run/image/image.tar

cat >/run/kubelet.yaml <<END
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
address: 127.0.0.1
port: $port
healthzPort: 0
tlsCertFile: $PWD/server.crt
tlsPrivateKeyFile: $PWD/server.key
authentication: {x509: {clientCAFile: $PWD/ca.crt}}
volumePluginDir: /run/volume-plugins
resolvConf: ""
makeIPTablesUtilChains: false
cgroupsPerQOS: false
enforceNodeAllocatable: []
oomScoreAdj: 0
failSwapOn: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
END
"$kubelet" --config /run/kubelet.yaml --kubeconfig admin.kubeconfig --hostname-override 127.0.0.1 &
read -r _

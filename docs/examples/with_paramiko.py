"""Runs a command through Limen with Paramiko 3.5 or later.

Usage: with_paramiko.py LOGIN@RESOURCE.CLUSTER.limen COMMAND
"""

import base64
import os
import pathlib
import socket
import subprocess
import sys
import time

import paramiko
from cryptography.hazmat.primitives import serialization as ssh


class AskingForCertificates(paramiko.Transport):
    preferred_keys = ("ssh-ed25519-cert-v01@openssh.com",)


class Certified(paramiko.MissingHostKeyPolicy):
    """Paramiko ignores `@cert-authority`, and `AutoAddPolicy` would let the proxy pose as the host."""

    def __init__(self, known_hosts):
        lines = known_hosts.read_bytes().splitlines()
        self.authorities = [ssh.load_ssh_public_key(line.split(maxsplit=2)[2]) for line in lines]

    def missing_host_key(self, client, hostname, key):
        blob = key.public_blob
        certificate = ssh.load_ssh_public_identity(blob.key_type.encode() + b" " + base64.b64encode(blob.key_blob))
        certificate.verify_cert_signature()
        if not (
            certificate.signature_key() in self.authorities
            and certificate.type == ssh.SSHCertificateType.HOST
            and hostname.encode() in certificate.valid_principals
            and certificate.valid_after <= time.time() < certificate.valid_before
        ):
            raise paramiko.SSHException(f"the certificate of {hostname} is not trusted")


def connect(login, host):
    home = pathlib.Path(os.environ.get("LIMEN_HOME", "~/.config/limen")).expanduser()
    files = home / "clusters" / host.split(".")[-2]
    # Paramiko's own ProxyCommand would hide why a session was refused or ended.
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.Popen(["limen", "ssh-pipe", "--home", home, "--", login, host], stdin=theirs, stdout=theirs)
    client = paramiko.SSHClient()
    client.set_missing_host_key_policy(Certified(files / "known_hosts"))
    key = paramiko.PKey.from_path(files / "id_ed25519-cert.pub")
    client.connect(host, username=login, sock=ours, pkey=key, transport_factory=AskingForCertificates)
    return client


if __name__ == "__main__":
    target, command = sys.argv[1:]
    with connect(*target.rsplit("@", 1)) as client:
        _, output, _ = client.exec_command(command)
        output.channel.shutdown_write()
        sys.stdout.buffer.write(output.read())
        sys.exit(output.channel.recv_exit_status())

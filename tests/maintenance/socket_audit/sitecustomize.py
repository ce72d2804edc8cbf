"""Log socket use, and block every address but one, in each process that has this directory on PYTHONPATH."""

import os
import socket
import sys

ALLOWED_ADDRESS = os.environ["ALLOWED_ADDRESS"]


def append_log(line):
    with open(os.environ["SOCKET_LOG"], "a", encoding="utf-8") as log:
        log.write(f"{os.getpid()} {line}\n")


def audit_socket_event(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        if arguments[0].family not in (socket.AF_INET, socket.AF_INET6) or not arguments[1]:
            return
        address = ":".join(map(str, arguments[1][:2]))
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        address = ":".join(map(str, arguments[:2]))
    else:
        return
    append_log(address)
    if address != ALLOWED_ADDRESS:
        raise ConnectionRefusedError(address)


append_log("started")
sys.addaudithook(audit_socket_event)

"""Several processes as a launcher would start them, but forked from a server that has torch loaded."""

import multiprocessing
import os
import socket
import sys

from support import run_and_die


def _as_rank(environment, function, arguments):
    os.environ.update(environment)
    function(*arguments)


def start_all(function, each):
    """`each` has the arguments of every rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "SHOESTRING_DEVICE": "cpu"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(each)))
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["shoestring.cli", "shoestring.training.entry", "pytest"])
    processes = []
    for rank, arguments in enumerate(each):
        environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        processes.append(context.Process(target=_as_rank, args=(environment, function, arguments), daemon=True))
        processes[-1].start()
    return processes


def start_commands(each, on_disk=False):
    return start_all(run_and_die, [([*map(str, arguments)], on_disk, None) for arguments in each])


def exit_codes(processes):
    for process in processes:
        process.join(120)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def together(count, *arguments, on_disk=False):
    return exit_codes(start_commands([arguments] * count, on_disk))

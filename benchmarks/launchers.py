"""A Python program as two processes on this machine's loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(*program):
    """`program` is a script or "-m MODULE", and then its arguments."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *program]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)


def srun_variables(rank, port):
    """What srun gives task `rank`, "0" or "1", of a step."""
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    task = {"SLURM_NODEID": "0", "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    return LOOPBACK | step | task | {"MASTER_PORT": port}


def srun(*program):
    """Run `program` as the two tasks of a step. Returns their exit statuses."""
    command, port = [sys.executable, *program], free_port()
    tasks = [
        subprocess.Popen(command, env=os.environ | srun_variables(i, port), stdout=sys.stderr)
        for i in "01"
    ]
    return [task.wait() for task in tasks]

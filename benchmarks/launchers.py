"""`skysieve run` as two processes on this machine's loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(config, out):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launcher, "-m", "skysieve", "run", config, "--out", out]
    return subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True)


def srun(config, *outs):
    """With the variables that srun gives each task of a step. Returns the finished processes."""
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    step |= {"SLURM_NODEID": "0", "MASTER_PORT": free_port()}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "skysieve", "run", config, "--out", out],
            env=os.environ | LOOPBACK | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, out in zip("01", outs, strict=True)
    ]
    outputs = [task.communicate()[0] for task in tasks]
    return [
        subprocess.CompletedProcess(t.args, t.returncode, text)
        for t, text in zip(tasks, outputs, strict=True)
    ]

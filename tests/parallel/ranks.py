"""Runs a function on several real processes. They fork from a server that has imported everything once."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from pathlib import Path
from unittest import mock

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled on first use.
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}  # Two ranks cannot share one GPU.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["ranks", "tiny", "peft", "trl_dpo_ext.trainers.dpo", "transformers.models.llama.modeling_llama"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def zero(stage, **extra):
    """The settings of `DPOConfig` for a ZeRO stage, or for DDP if it is None."""
    settings = {"use_cpu": True, "ddp_backend": "gloo"}
    if stage is not None:
        automatic = (
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 100_000)
        settings["deepspeed"] = {
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets},
            "bf16": {"enabled": "auto"},
            "zero_allow_untested_optimizer": True,
            **dict.fromkeys(automatic, "auto"),
            **extra,
        }
    return settings


def _rank(function, arguments, rank, size, port, folder):
    os.chdir(folder)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    from huggingface_hub import constants

    constants.HF_HOME = str(Path(folder, f"cache-of-rank-{rank}"))  # No shared disk.
    try:
        result, code = function(*arguments), 0
    except BaseException:
        result, code = traceback.format_exc(), 1
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(result))
    os._exit(code)


def launch(function, *arguments, size=2, timeout=120):
    """Each rank's result. Raises with the ranks' tracebacks if one fails, or if they hang."""
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    files, port = [Path(f"result-{rank}") for rank in range(size)], free_port()
    for file in files:
        file.unlink(missing_ok=True)
    processes = [
        CONTEXT.Process(target=_rank, args=(function, arguments, r, size, port, os.getcwd())) for r in range(size)
    ]
    with mock.patch.dict(os.environ, ON_THE_CPU):
        for process in processes:
            process.start()
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
    if codes != [0] * size:
        raise RuntimeError(f"Exit codes {codes}\n" + "\n".join(r for r in results if isinstance(r, str)))
    return results

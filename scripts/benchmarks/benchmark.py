"""Time stock TRL and trl_dpo_ext on the same batches, each in a process of its own.

    python scripts/benchmarks/benchmark.py HuggingFaceTB/SmolLM2-135M-Instruct pairs.jsonl [more.jsonl ...]

The rows take turns, `--repeats` times. "seconds" is the median of the job itself, with its reference pass, and "range"
its fastest and slowest run. "set-up" is building the trainer, which tokenizes the data and loads or copies a reference.
"GFLOP/s" is the device's matmul rate just after the row, which shows whether a shared machine changed its speed.
"share" is the part of that rate that went into distinct tokens.
"""

import argparse
import copy
import importlib
import json
import math
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from harness import emulate_gpu, process_seconds, profiled

ROWS = {
    "trl": "TRL, defaults",
    "trl-fp32": "TRL, defaults but bf16=False",
    "trl-fast": "TRL, fastest settings",
    "ours": "trl_dpo_ext, defaults, cold",
    "ours-checkpointing": "trl_dpo_ext, checkpointing on, cold",
    "ours-grouped": "trl_dpo_ext, grouped by prompt, cold",
    "ours-compiled": "trl_dpo_ext, torch_compile, cold",
    "ours-simpo": "trl_dpo_ext, SimPO: no reference",
    "trl-liger": "TRL, fastest settings with Liger",
    "ours-warm": "trl_dpo_ext, reference scores stored",
}
SIMPLE_ROWS = {
    "trl-fp32": {"bf16": False},
    "ours-checkpointing": {"activation_checkpointing": True},
    "ours-grouped": {"train_sampling_strategy": "group_by_prompt"},
    "ours-compiled": {"torch_compile": True},
    "ours-simpo": {"loss_type": "simpo", "beta": 2.0},
}


def row_settings(row: str, step_size: int, fast_batch_size: int | None) -> dict[str, Any]:
    """What a row changes in `DPOConfig`. Every row keeps `step_size` pairs in an optimizer step."""
    import torch

    if not row.startswith(("trl-fast", "trl-liger")):
        return SIMPLE_ROWS.get(row, {})
    cuda = torch.cuda.is_available()
    # One pair at a time pads least, and a CPU gains nothing from larger batches or from rounded widths.
    batch_size = fast_batch_size or (step_size if cuda else 1)
    return {
        "activation_checkpointing": False,
        "use_liger_kernel": row == "trl-liger",
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "gradient_accumulation_steps": step_size // batch_size,
        **({} if cuda else {"bf16": torch.ops.mkldnn._is_mkldnn_bf16_supported(), "pad_to_multiple_of": None}),
    }


def zero_settings(stage: int, cuda: bool) -> dict[str, Any]:
    """The same for every row. On a CPU it is fp32, since DeepSpeed's bf16 would time the emulation of bf16."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled inside the timing.
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    zero = {"stage": stage, "reduce_bucket_size": 5_000_000}
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto") | {"zero_optimization": zero}
    if cuda:
        return {"deepspeed": config | {"bf16": {"enabled": "auto"}}}
    deepspeed.init_distributed("gloo")
    return {"deepspeed": config, "bf16": False, "ddp_backend": "gloo"}


def measure(options: argparse.Namespace) -> None:
    """Run one row in this process and leave its figures in the scratch folder."""
    import torch
    import transformers
    from datasets import load_dataset
    from synthetic import as_pairs, with_random_images

    if options.emulate:
        emulate_gpu()
    row, scratch, cuda = options.measure, Path(options.scratch), torch.cuda.is_available()
    package = importlib.import_module("trl" if row.startswith("trl") else "trl_dpo_ext")
    kind = "Reward" if options.reward else "DPO"
    trainer_class, config_class = getattr(package, f"{kind}Trainer"), getattr(package, f"{kind}Config")
    data = load_dataset("json", data_files=options.file, split="train", cache_dir=str(scratch / row))
    data = data.select(range(options.skip, options.skip + options.pairs))
    data = with_random_images(data) if options.images else data
    tokenizer = transformers.AutoProcessor.from_pretrained(options.model)
    head = "SequenceClassification" if options.reward else "ImageTextToText" if options.images else "CausalLM"
    auto, labels = getattr(transformers, f"AutoModelFor{head}"), {"num_labels": 1} if options.reward else {}
    step_size, pairs = options.batch_size * options.accumulation, len(data)
    if "completions" in data.column_names:
        written_out = as_pairs(data)
        pairs = len(written_out)
        if row.startswith("trl"):  # It takes pairs only, so it gets them in as many steps.
            options.accumulation = math.ceil(options.accumulation * pairs / len(data))
            data, step_size = written_out, options.batch_size * options.accumulation
    settings = {
        "output_dir": str(scratch / row),
        "use_cpu": not cuda,
        "per_device_train_batch_size": options.batch_size,
        "per_device_eval_batch_size": options.batch_size,
        "gradient_accumulation_steps": options.accumulation,
        "max_length": options.max_length,
        "num_train_epochs": 1,
        "max_steps": options.steps or -1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **row_settings(row, step_size, options.fast_batch_size),
    }
    if options.zero:
        settings |= zero_settings(options.zero, cuda)
    if row.startswith("ours") and not options.reward:
        settings["ref_store"] = str(scratch / ("store" if row in ("ours", "ours-warm") else f"store-{row}"))
    args = config_class(**settings)  # Before the model, so that ZeRO-3 loads it sharded.
    reference = None
    torch.manual_seed(0)
    if options.from_config:
        with torch.device(args.device):
            config = transformers.AutoConfig.from_pretrained(options.model, **labels)
            model = auto.from_config(config, dtype=getattr(torch, options.from_config))
        for weight in model.parameters():  # As in a real checkpoint, which is stored in bf16.
            weight.data.copy_(weight.data.bfloat16())
        # The weights are not on disk.
        if (row.startswith("trl") or options.task == "score") and not (options.lora or options.reward):
            reference = copy.deepcopy(model)
    else:
        model = auto.from_pretrained(options.model, dtype=torch.float32, **labels)
    peft_config = None
    if options.lora:
        from peft import LoraConfig

        peft_config = LoraConfig(
            r=16, target_modules="all-linear", task_type="SEQ_CLS" if options.reward else "CAUSAL_LM"
        )

    def report(**figures: Any) -> None:
        count = options.steps * step_size if options.steps else pairs
        peak = torch.cuda.max_memory_allocated() if cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        figures.update(seconds=time.perf_counter() - start, set_up=set_up, peak=peak, pairs=count)
        # Otherwise its steps hold other rows, or it has another loss.
        figures["comparable"] = row not in ("ours-grouped", "ours-simpo") and "completions" not in data.column_names
        if figures["losses"] and options.task in ("train", "evaluate"):
            from arithmetic import matmul_rate, operations

            half = cuda or (args.bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
            figures["rate"] = matmul_rate(args.device, torch.bfloat16 if half else torch.float32)
            if row == "ours" and options.processes == 1 and not (options.images or options.steps or options.reward):
                figures["operations"] = operations(trainer, step_size, options.task == "train")
        figures["aside"] = time.perf_counter() - start - figures["seconds"]
        (scratch / f"{row}.{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))

    def give_up() -> None:
        report(losses=None)
        os._exit(0)

    start, set_up = time.perf_counter(), 0.0
    if options.task == "score" and row.startswith("ours"):
        shared = {"max_length": options.max_length, "ref_store": settings.get("ref_store")}
        reference = None if options.reward else reference or options.model
        data = package.score_pairs(model.to(args.device), reference, data, processing_class=tokenizer, **shared)
        report(losses=[-torch.tensor(data["probability"][:]).log().mean().item()])
        return
    job = "evaluate" if options.task == "score" else options.task  # TRL's nearest to `score_pairs`.
    trainer = trainer_class(
        model,
        *([] if options.reward else [reference]),
        args=args,
        train_dataset=data,
        eval_dataset=data if job == "evaluate" else None,
        processing_class=tokenizer,
        peft_config=peft_config,
    )
    timer = threading.Timer(options.time_limit, give_up)
    timer.daemon = True
    timer.start()
    data = trainer.train_dataset
    if job != "prepare":
        set_up, start = time.perf_counter() - start, time.perf_counter()
        with profiled(options.profile):
            getattr(trainer, job)()
    timer.cancel()
    key = "loss" if job == "train" else "eval_loss"
    report(losses=[log[key] for log in trainer.state.log_history if key in log])


def launch(arguments: list[str], file: str, row: str, scratch: str, processes: int = 1) -> dict[str, Any]:
    """The figures of a row, with the highest peak of its processes, and their `whole` time from start to exit."""
    torchrun = ["-m", "torch.distributed.run", "--master_addr=127.0.0.1", f"--nproc_per_node={processes}"]
    python = [sys.executable, *(torchrun if processes > 1 else [])]
    own = ["--measure", row, "--file", file, "--scratch", scratch]
    seconds = process_seconds([*python, __file__, *arguments, *own])
    ranks = [json.loads(Path(scratch, f"{row}.{rank}.json").read_text()) for rank in range(processes)]
    return ranks[0] | {"peak": max(rank["peak"] for rank in ranks), "whole": seconds - ranks[0]["aside"]}


def median_of(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The run of median time, with the range of all."""
    runs = sorted(runs, key=lambda run: run["seconds"])
    middle = runs[(len(runs) - 1) // 2] | {"range": [runs[0]["seconds"], runs[-1]["seconds"]]}
    return middle | {name: statistics.median(run[name] for run in runs) for name in ("seconds", "set_up")}


def comparisons(results: dict[str, dict[str, Any]]) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    finished = [row for row in results if row.startswith("ours") and results[row]["losses"] is not None]
    stock = [row for row in results if row.startswith("trl")]
    return {f"{row} against {other}": (results[row], results[other]) for row in finished for other in stock}


def table(results: dict[str, dict[str, Any]]) -> str:
    """Figures, then each of our rows against each TRL row. A row that was stopped gives bounds."""
    lines = [
        f"{'':40}{'seconds':>10}{'range':>14}{'set-up':>10}{'pairs/s':>10}{'peak GB':>10}{'GFLOP/s':>10}{'share':>10}"
    ]
    for row, result in results.items():
        more, less = ("", "") if result["losses"] is not None else (">", "<")
        seconds, peak = result["seconds"], result["peak"] / 1e9
        cells = f"{more}{seconds:.1f}", "{:.1f}-{:.1f}".format(*result["range"]).rjust(14), f"{result['set_up']:.1f}"
        cells += f"{less}{result['pairs'] / seconds:.3f}", f"{more}{peak:.2f}"
        rate = f"{result['rate'] / 1e9:.0f}" if "rate" in result else ""
        share = f"{result['operations'] / result['rate'] / seconds:.0%}" if "operations" in result else ""
        lines.append(f"{ROWS[row]:40}" + "".join(f"{cell:>10}" for cell in (*cells, rate, share)))
    lines.append(f"\n{'':40}{'speed':>10}{'memory':>10}{'loss gap':>10}")
    for name, (ours, trl) in comparisons(results).items():
        more, less, gap = ">", "<", "-"
        if trl["losses"] is not None:
            more = less = ""
        if trl["losses"] is not None and ours["comparable"]:
            gap = f"{max((abs(a - b) for a, b in zip(ours['losses'], trl['losses'], strict=True)), default=0):.1e}"
        cells = f"{more}{trl['seconds'] / ours['seconds']:.2f}x", f"{less}{ours['peak'] / trl['peak']:.0%}", gap
        lines.append(f"{name:40}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def means(files: list[dict[str, dict[str, Any]]]) -> str:
    lines, found = ["\nGeometric means"], [comparisons(results) for results in files]
    for name in (name for name in found[0] if all(name in each for each in found)):
        both = [each[name] for each in found]
        mean = statistics.geometric_mean(trl["seconds"] / ours["seconds"] for ours, trl in both)
        cell = ">" * any(trl["losses"] is None for _, trl in both) + f"{mean:.2f}x"
        lines.append(f"{name:40}{cell:>10}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("data", nargs="+", help="JSON Lines files in TRL's layout, gzipped or not")
    parser.add_argument("--task", choices=["train", "evaluate", "score", "prepare"], default="train")
    parser.add_argument("--pairs", type=int, default=32, help="by default four steps")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, help="train only so many steps, on rows drawn from all of --pairs")
    parser.add_argument("--skip", type=int, default=0, help="rows to pass over at the start of the file")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=1, help="batches in an optimizer step")
    parser.add_argument(
        "--fast-batch-size", type=int, help="of the row trl-fast: by default 1, or on a GPU a whole step"
    )
    parser.add_argument("--max-length", type=int, default=1024)
    parser.add_argument("--processes", type=int, default=1, help="each takes batches of --batch-size pairs")
    parser.add_argument("--zero", type=int, choices=[1, 2, 3], help="a DeepSpeed ZeRO stage, for several processes")
    parser.add_argument("--from-config", metavar="DTYPE", help="use random weights of this dtype, such as float32")
    parser.add_argument("--images", action="store_true", help="give each row a random image, for a vision model")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--reward", action="store_true", help="time RewardTrainer in place of DPOTrainer")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["trl", "trl-fast", "ours"])
    parser.add_argument("--time-limit", type=float, default=900, help="seconds after which a row is stopped")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the figures; its other rows are shown too")
    parser.add_argument("--profile", type=Path, help="a text file for the operations that take the most time")
    parser.add_argument("--emulate", action="store_true", help="run a GPU's code paths on the CPU; times mean nothing")
    for own in ("--measure", "--file", "--scratch"):
        parser.add_argument(own, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options)
        return
    if options.task == "score" and options.lora:
        parser.error("--task score takes no --lora")
    if "ours-warm" in options.rows and "ours" not in options.rows:
        parser.error("the row ours-warm reuses the scores of the row ours: ask for both")

    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    failures = []
    for file in options.data:
        name = Path(file).name.partition(".")[0]
        rows = results.setdefault(name, {})
        runs: dict[str, list[dict[str, Any]]] = {row: [] for row in ROWS if row in options.rows}
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as scratch:
                for row in list(runs):
                    print(f"Running {name}: {ROWS[row]}", file=sys.stderr, flush=True)
                    try:
                        runs[row].append(launch(sys.argv[1:], file, row, scratch, options.processes))
                        rows[row] = median_of(runs[row])
                    except ChildProcessError as error:  # One row may run out of memory, and the others still count.
                        failures.append(f"{name}: {error}")
                        del runs[row]
                        rows.pop(row, None)
                    if options.results:
                        options.results.write_text(json.dumps(results))
        print(f"\n{name}\n{table({row: rows[row] for row in ROWS if row in rows})}", flush=True)
    if len(results) > 1:
        print(means(list(results.values())))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

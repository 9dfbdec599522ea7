"""The command line. It imports nothing heavy until a command runs."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence

from .. import __version__

# What a user can cause and mend. Anything else is a fault of ours, and keeps its traceback.
MISTAKES = (ValueError, OSError, FloatingPointError, NotImplementedError, ImportError, MemoryError)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trl-dpo-ext", description="Direct Preference Optimization, built on TRL.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", add_help=False, help="train, with the flags and YAML configs of `trl dpo`")
    commands.add_parser("reward", add_help=False, help="train a reward model, with the flags of `trl reward`")
    check = commands.add_parser("check", help="check preference data; needs only a tokenizer")
    score = commands.add_parser("score", help="score every pair, and write the table and a report")
    sample = commands.add_parser("sample", help="draw answers to prompts, judge them, and write ranked rows")
    for command in (check, score, sample):
        command.add_argument("--model_name_or_path", "--model", required=True, help="a Hub id or a folder")
        command.add_argument("--dataset_name", "--data", required=True, help="a file, a folder or a Hub id")
        command.add_argument("--dataset_config", help="the configuration of a Hub dataset, or a workbook's sheet")
        command.add_argument("--split", default="train", help="of a folder or a Hub dataset (default: train)")
        command.add_argument("--columns", nargs="+", metavar="OURS=YOURS", help="such as prompt=question chosen=best")
        command.add_argument("--chat", action="store_true", help="make plain strings the turns of a chat")
    for command in (check, score):
        command.add_argument("--verdicts", nargs="+", metavar="MEANING=VALUE", help="such as first=A second=B tie=same")
        command.add_argument("--eval_fraction", type=float, help="the part to hold out, as in `train`")
    check.add_argument("--max_length", type=int, default=1024, help="tokens of prompt plus answer (default: 1024)")
    score.add_argument("--max_length", type=int, help="tokens of prompt plus answer (default: the run's, or 1024)")
    check.add_argument("--eval_dataset_name", help="held-out data, to check too and to compare with")
    check.add_argument("--eval_split", default="test", help="of --eval_dataset_name (default: test)")
    score.add_argument("--ref_model", help="the model that training started from (default: the run's reference)")
    score.add_argument("--beta", type=float, help="the scale of the rewards (default: the run's, or 0.1)")
    score.add_argument(
        "--output", default="scores.parquet", help="a .parquet, .jsonl or .csv file (default: %(default)s)"
    )
    score.add_argument("--report", help="the HTML report (default: beside the table)")
    score.add_argument("--by", nargs="+", metavar="COLUMN", help="columns to break the report down by")
    score.add_argument("--overwrite", action="store_true", help="replace existing output files")
    sample.add_argument("--judge", required=True, help="a reward model, or FILE.py:FUNCTION of (prompts, answers)")
    sample.add_argument("--output", default="ranked.jsonl", help="run it again to go on (default: %(default)s)")
    sample.add_argument("--n", "-n", type=int, default=4, help="answers to each prompt (default: 4)")
    sample.add_argument("--max_new_tokens", type=int, default=256, help="where answers are cut off (default: 256)")
    sample.add_argument("--temperature", type=float, default=1.0, help="(default: 1)")
    sample.add_argument("--batch_size", type=int, default=32, help="answers generated at once (default: 32)")
    sample.add_argument("--seed", type=int, default=0, help="(default: 0)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    argv = list(sys.argv[1:] if argv is None else argv)
    # Those that train have a parser of their own, which TRL builds from the configs.
    options = argv[1:] if argv[:1] in (["train"], ["reward"]) else parser.parse_args(argv)
    try:
        importlib.import_module(f".{argv[0]}", __name__).run(options)
    except MISTAKES as error:
        if os.environ.get("TRL_DPO_EXT_DEBUG"):
            raise
        items = (" ".join(part.split()) for part in re.split(r"\n  (?=`)", str(error)))  # One line, or a list.
        sys.exit("trl-dpo-ext: error: " + "\n  ".join(items))
    except KeyboardInterrupt:
        sys.exit(130)

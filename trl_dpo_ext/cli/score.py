"""`trl-dpo-ext score`."""

import argparse
from pathlib import Path

from .inputs import importing, load_rows, split_off


def run(options: argparse.Namespace) -> None:
    from ..metrics.export import FORMATS, write_table

    output = Path(options.output)
    report = Path(options.report or output.with_suffix(".html"))
    if output.suffix not in FORMATS or report == output:
        raise ValueError(f"--output must end in one of {', '.join(FORMATS)}, and differ from --report.")
    for path in (path for path in (output, report) if path.exists() and not options.overwrite):
        raise FileExistsError(f"{path} exists. Choose another name, or add --overwrite.")
    dataset = load_rows(options.dataset_name, options.split, options.dataset_config, options)
    if options.eval_fraction is not None:
        _, dataset = split_off(dataset, options)

    with importing():
        from ..metrics.report import write_report
        from ..metrics.table import SCORE_COLUMNS, score_columns, table_metrics
        from ..scoring import score_pairs

    if missing := set(options.by or []) - {*dataset.column_names, *SCORE_COLUMNS}:
        raise ValueError(f"--by names {sorted(missing)}, and the data has the columns {dataset.column_names}.")
    model = options.model_name_or_path
    table = score_pairs(model, options.ref_model, dataset, options.beta, max_length=options.max_length or "run")
    write_table(table, output)
    write_report(table, report, model if Path(model).is_dir() else None, options.by)
    found = table_metrics({name: table.data.column(name).to_numpy() for name in score_columns(table.column_names)})
    print(
        f"{len(table):,} pairs, accuracy {found['accuracy']:.3f} (95% interval {found['accuracy_low']:.3f} to "
        f"{found['accuracy_high']:.3f}). Wrote {output} and {report}"
    )

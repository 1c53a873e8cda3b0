"""The benchmark's command line."""

import logging
import time
from collections import defaultdict
from pathlib import Path

import click
import rich.console
import rich.table

import refkern
from benchmarks.diff.cases import BUILDERS, Case, list_model_ids, load_cases
from benchmarks.diff.scoring import Result, get_paths, score_case, summarize_results


@click.command()
@click.argument("cache_directory", type=click.Path(path_type=Path))
@click.argument("case_ids", nargs=-1)
@click.option("--family", "families", type=click.Choice(list(BUILDERS)), multiple=True, default=["random"])
@click.option("--seeds", type=(int, int), default=(0, 20), metavar="START STOP", show_default=True)
@click.option("--conversion", "conversions", multiple=True, help="Score only this conversion, such as int8.")
@click.option("--build-only", is_flag=True, help="Fill the cache, and score nothing.")
def main(
    cache_directory: Path,
    case_ids: tuple[str, ...],
    families: tuple[str, ...],
    seeds: tuple[int, int],
    conversions: tuple[str, ...],
    build_only: bool,
) -> None:
    """Score refkern.diff, with models cached in CACHE_DIRECTORY. With CASE_IDS, print those cases' reports."""
    logging.disable(logging.WARNING)  # The converters log every node.
    if case_ids:
        for case_id in case_ids:
            cases_by_id = {case.id: case for case in load_cases(cache_directory, case_id.split("/")[0])}
            print_case(cache_directory, cases_by_id[case_id])
        return
    model_ids = [model_id for family in families for model_id in list_model_ids(family, range(*seeds))]
    cases = [case for model_id in model_ids for case in load_cases(cache_directory, model_id)]
    if build_only:
        return
    start, results = time.process_time(), []
    for case in cases:
        if not conversions or case.conversion in conversions:
            results.append(result := score_case(cache_directory, case))
            if result.outcome != "pass":
                evidence = result.exception.partition("\n")[0] or format_faults(case)
                print(f"{result.outcome:15}{case.id:45}{evidence}", flush=True)
    print_summary(results)
    print(f"{len(results)} cases in {time.process_time() - start:.0f} s of CPU time.")


def format_faults(case: Case) -> str:
    return "; ".join(f"{fault.description} at {sorted(set(fault.op_indices))}" for fault in case.faults)


def print_case(cache_directory: Path, case: Case) -> None:
    paths = get_paths(cache_directory, case)
    print(f"{case.id}: {format_faults(case) or 'no fault'}\nrefkern diff", *paths)
    print(refkern.diff(*paths), end="\n\n")


def print_summary(results: list[Result]) -> None:
    by_conversion, by_fault_kind = defaultdict(list), defaultdict(list)
    for result in results:
        by_conversion[result.case.conversion].append(result)
        if len(result.case.faults) == 1:
            by_fault_kind[f"fault: {result.case.faults[0].kind}"].append(result)
    table = rich.table.Table("", *summarize_results([]), box=None)
    for label, group in [*by_conversion.items(), *sorted(by_fault_kind.items()), ("all", results)]:
        table.add_row(label, *summarize_results(group).values())
    rich.console.Console(width=120).print(table)


main()

"""`keepwarm stabilize`: show what `stabilize` would edit, and save."""

import json
from pathlib import Path

import click

from keepwarm.accounting.record import Flag
from keepwarm.cli.common import current_settings, json_option, print_json, printable, show_count
from keepwarm.tools.preview import Preview


@click.command(epilog="FILE is a request, or a log of them.")
@click.argument("file", type=Path)
@click.option("--model", metavar="NAME", help="In place of the file's model.")
@click.option("--bodies", is_flag=True, help="Also show each edited request as it would be sent.")
@click.option("--split", is_flag=True, help='Only the cuts, as with stabilize = "split".')
@json_option
def stabilize(file: Path, model: str | None, bodies: bool, split: bool, as_json: bool) -> None:
    preview = Preview(file, model, current_settings(), split=split)
    rows, count, edited = [], 0, 0
    for number, repairs, body in preview.edits():
        count += 1
        if count % 200 == 0:
            show_count(f"{count:,} requests")
        if not repairs:
            continue
        edited += any(repair.kind is not Flag.STABILIZE_STOOD_DOWN for repair in repairs)
        sent = {"body": json.loads(body)} if bodies else {}
        if as_json:
            rows.append({"line": number, "edits": repairs, **sent})
            continue
        print(f"Request {count:,} (line {number:,})")
        shown = json.dumps(sent["body"], indent=2, ensure_ascii=False).split("\n") if sent else []
        for line in (*map(str, repairs), *shown):
            print(f"  {printable(line)}")
    shares = preview.shares() if edited and count > 1 else None
    if as_json:
        costs = shares and shares._asdict()
        print_json({"requests": count, "edited": edited, "simulated_cost": costs, "changes": rows})
        return
    print(f"stabilize would edit {edited:,} of {count:,} requests.")
    if shares is not None:
        print(
            f"Simulated, the input costs {shares.stabilized:.1%} of uncached with it, "
            f"and {shares.without:.1%} without."
        )
    if count == 1:
        print("Splits, and most changing lines, are found by comparing: give several requests.")

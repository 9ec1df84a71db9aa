"""`refold verify`."""

from typing import BinaryIO

import click
from msgspec.structs import asdict

from refold import audit
from refold.actors.audit.bundles import MAX_BUNDLE_BYTES
from refold.actors.audit.signing import MAX_ANCHOR_BYTES
from refold.cli.errors import CheckFailed
from refold.cli.options import json_option, log_option
from refold.cli.output import one_line, print_json, progress

UNANCHORED_LOG = (
    "Without an anchor this cannot prove that the log's tail was not cut,"
    " or that it was not rewritten whole: see `refold anchor`."
)
UNANCHORED_BUNDLE = (
    "Without an anchor this cannot prove that the bundle comes from any real log:"
    " it only agrees with itself."
)


@click.command()
@click.argument("bundle", type=click.File("rb"), required=False)
@click.option("--anchor", type=click.File("rb"), help="An anchor that was kept elsewhere.")
@click.option("--key", type=click.File("rb"), help="The public key that must have signed it.")
@log_option
@json_option
def command(
    bundle: BinaryIO | None,
    anchor: BinaryIO | None,
    key: BinaryIO | None,
    location: str,
    as_json: bool,
) -> None:
    """Check every record of the log, and name the first bad one; or check a BUNDLE, with no log."""
    pinned, public = (file.read(MAX_ANCHOR_BYTES + 1) if file else None for file in (anchor, key))
    verdict: audit.Verdict | audit.BundleVerdict
    if bundle is None:
        with progress("verifying") as report:
            verdict = audit.verify(location, anchor=pinned, key=public, progress=report)
        found = f"{verdict.records:,} records, {verdict.erased:,} of them erased"
        limits = "The log extends the anchor." if anchor else UNANCHORED_LOG
    else:
        verdict = audit.verify_bundle(bundle.read(MAX_BUNDLE_BYTES + 1), anchor=pinned, key=public)
        found = f"run {verdict.run_id}, {verdict.status} as of its last record here"
        limits = "Its records are in the anchored log." if anchor else UNANCHORED_BUNDLE
    if anchor:
        limits += " The key signed the anchor." if key else " No key, so no signature was checked."
    if as_json:
        unproven = {"anchored": bool(anchor), "note": limits} if verdict.ok else {}
        print_json(asdict(verdict) | unproven)
    else:
        problem = one_line(verdict.problem or "")
        click.echo(f"ok: {found}\n{limits}" if verdict.ok else f"FAILED: {problem}")
    if not verdict.ok:
        raise CheckFailed

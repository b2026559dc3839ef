"""The client's side of one case of a table."""

from __future__ import annotations

from pathlib import Path

from opscope.client.request import Request
from opscope.client.shipping.packing import Named
from opscope.worker.cases.case import NO_REFERENCE, Case, Options


def case_request(case: Case, table: str, options: Options) -> Request:
    """Its arguments are never loaded. Naming a function is what sends the user's modules along."""
    names = [name for name in (case.function, case.reference) if name and name != NO_REFERENCE]
    # A file beside the table comes before an installed package of its name, as beside a script.
    beside = [Path(table).with_name(f"{name.partition('.')[0]}.py") for name in names]
    names += [f"{file}:_" for file in beside if file.is_file()]
    settings = {"case": case, "options": options}
    return Request("case", case.function, [*map(Named, names)], settings=settings)

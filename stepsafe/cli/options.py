"""Options that several commands take."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter

JsonFlag = Annotated[bool, Parameter(name="--json", help="Print one JSON value and nothing else.", show_default=False)]
Store = Annotated[str | None, Parameter(help="The folder or URL that holds jobs, in place of the file's `store`.")]
Repeated = Annotated[Sequence[str], Parameter(consume_multiple=False, json_list=False, show_default=False)]
Overrides = Annotated[Repeated, Parameter(name="--set", help="KEY=VALUE: change one key of the job.")]
Words = Annotated[str, Parameter(json_list=False, json_dict=False)]

"""The `emberstore` command, and the function behind each of its subcommands."""

from emberstore.format.exchange import VectorFileError
from emberstore.tools.compacting import Compaction, compact
from emberstore.tools.exporting import export_table
from emberstore.tools.following import Pulled, follow
from emberstore.tools.importing import Imported, Understood, import_table
from emberstore.tools.inspecting import Inspection, TableReport, inspect
from emberstore.tools.merging import merge
from emberstore.tools.planning import BudgetReport, CapacityReport, Plan, ShareReport, plan
from emberstore.tools.searching import Nearest, Neighbour, nearest
from emberstore.tools.stressing.options import StressOptions
from emberstore.tools.stressing.report import StressReport
from emberstore.tools.stressing.run import stress
from emberstore.tools.verifying import Verification, verify

__all__ = [
    "BudgetReport",
    "CapacityReport",
    "Compaction",
    "Imported",
    "Inspection",
    "Nearest",
    "Neighbour",
    "Plan",
    "Pulled",
    "ShareReport",
    "StressOptions",
    "StressReport",
    "TableReport",
    "Understood",
    "VectorFileError",
    "Verification",
    "compact",
    "export_table",
    "follow",
    "import_table",
    "inspect",
    "merge",
    "nearest",
    "plan",
    "stress",
    "verify",
]

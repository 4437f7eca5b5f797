"""An import-linter contract: no files import each other in a circle, not even for types."""

from graphlib import CycleError, TopologicalSorter

import grimp
from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    """import-linter's own contract forbids circles between folders, which is stricter than we need."""

    def check(self, graph: grimp.ImportGraph, verbose: bool) -> ContractCheck:
        # The graph that we are given leaves out imports for types.
        whole = grimp.build_graph(*self.session_options["root_packages"], cache_dir=None)
        imports = {module: whole.find_modules_directly_imported_by(module) for module in whole.modules}
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(reversed(check.metadata["circle"])))

"""The kind of row that holds an engine to a model's golden token IDs."""

from collections.abc import Iterable
from typing import Any

from parity.errors import BadInput, unknown
from parity.kernels.patches.proof import changed_patch, tested_files
from parity.store.records.codec import plain
from parity.store.records.job import Measurement
from parity.store.records.keys import Key
from parity.store.records.receipt import Identity, Receipt
from parity.store.records.row import Row
from parity.store.workspace.items import Items, item
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import DoctorCheck, RowKind
from parity.store.workspace.suites import read_suite
from parity.store.workspace.tree import Tree


class ModelRow(RowKind):
    has_goldens = True

    def measure(self, job: JobSpec) -> Measurement:
        from parity.run.stages.entry import measure_stages

        return measure_stages(job)

    def why_receipt_is_invalid(self, job: JobSpec, receipt: Receipt) -> str | None:
        from parity.run.judge_again import why_receipt_is_invalid
        from parity.run.measure import LoadedTarget

        return why_receipt_is_invalid(LoadedTarget.load(job), receipt)

    def protected_values(self, tree: Tree, path: str, name: str, row: Row) -> Items:
        suite = read_suite(tree, row)
        items: Items = {Key.of("pin", name): item(path, row.model)}
        for case, settings in row.cases.items():
            items[Key.of("prompts", name, case)] = item(settings.prompts, {**plain(settings), "lines": suite[case]})
        return items

    def changed_files(self, job: JobSpec, ran: Identity) -> list[str]:
        changed = changed_patch(job.workspace, job.target, ran) if job.target.patch_function else []
        if not job.target.quantized:
            return changed
        from parity.store.workspace.quantized import files_have_changed

        return changed + ["quantized weights"] * files_have_changed(job)

    def tested_sources(self, tree: Tree, pin: dict[str, Any], ran: Identity) -> dict[str, str]:
        return {path: digest for path, digest in tested_files(ran).items() if not path.startswith("/")}

    def receipt_lines(self, receipt: Receipt) -> list[str]:
        if not (quality := receipt.judgement.quality):
            return []
        cost = f"KL {quality.kl:.2g} nats, top-1 agreement {quality.top1:.1%} over {quality.positions} positions"
        worst = ", ".join(f"{each.name} ({each.stored_as}, {each.error:.1%})" for each in quality.tensors[:2])
        return [
            f"  cost of {quality.method} against the original: {cost}",
            *([f"  lost most: {worst}"] if worst else []),
        ]

    def receipt_json(self, receipt: Receipt) -> dict[str, Any]:
        quality = receipt.judgement.quality
        return {"quality": plain(quality)} if quality else {}

    def reads(self, row: Row, path: str) -> bool:
        return any(case.prompts == path for case in row.cases.values())

    def withdraws_pass(self, job: JobSpec) -> bool:
        return not job.options.cases

    def readiness(self, workspace: Workspace, name: str, row: Row) -> Iterable[DoctorCheck]:
        from parity.run.status.doctor import model_checks

        return model_checks(workspace, name, row)

    def check_row(self, row: Row, keys: set[str], where: str) -> None:
        if "model" not in keys:
            raise BadInput(f"{where} has no [model] table, so it pins nothing. `parity add` writes one.")
        if not row.cases:
            raise BadInput(f"{where} has no cases, so there is nothing to check. Add a [cases.NAME] table.")
        for target_name, target in row.targets.items():
            for case in target.cases or ():
                if case not in row.cases:
                    raise unknown("case", case, row.cases, f"{where}: [targets.{target_name}]")

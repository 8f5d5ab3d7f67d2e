"""Judge one half of the corpus, and count the false alarms and the faults that were caught and named.

    python -m benchmarks.corpus.report FOLDER tuning|held-out [--save FILE] [--against FILE] [--list] [--wrong]

Each trace is judged with ten log-probabilities and with one. With none, it is judged from the scores of the text that
the engine wrote, where the corpus has that. Causes are those of `explain --offline`. To compare two releases, run this
file with the other one first on PYTHONPATH and `--save`, and then give the result to `--against`.
"""

import argparse
import json
import pickle
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.faults import peers
from parity.explain.causes import Explanation
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.judge.verdict import judge
from parity.store.host.words import table
from parity.store.records.target_table import make_target
from parity.store.records.trace import Trace
from testkit.rounding import with_fewer


def target_of(run, logprobs):
    if run["engine"] == "llama-cpp":
        serve = ["llama-server", "--port", "{port}", "-fa", "on" if run["attention"] == "flash" else "off"]
        return make_target("llama-cpp", "cpu", run["dtype"], serve=serve, logprobs=logprobs > 0)
    return make_target("command", "cpu", run["dtype"], command=["engine"], logprobs=logprobs > 0)


def traces(folder, only=()):
    """Yield each trace with its name, its run's settings, its oracle and its target."""
    for path in sorted(folder.glob("*.pickle")):
        if not all(word in path.name for word in only):
            continue
        world = pickle.loads(path.read_bytes())
        for run in world["runs"]:
            for logprobs, trace in ((10, run["trace"]), (1, run["trace"]), (0, run["written"])):
                if trace is None:
                    continue
                outputs = {index: with_fewer(output, logprobs) for index, output in trace.outputs.items()}
                name = " ".join([path.stem, run["engine"], run["dtype"], run["attention"], run["fault"]]).strip()
                settings = run | {"name": name, "logprobs": logprobs, "model": world["model"]}
                fewer = Trace(trace.asked, outputs, trace.problems, scores=trace.scores)
                yield settings, world["oracle"], target_of(run, logprobs), fewer


def outcome(run, oracle, target, trace):
    judgement = judge(oracle, target, trace)
    verdict = "fail" if judgement.problems else "inconclusive" if judgement.inconclusive else "pass"
    closest = max(judgement.checks, key=lambda check: check.used, default=None)
    said = judgement.problems[0].message if judgement.problems else judgement.inconclusive or ""
    named = None
    if run["fault"] and judgement.problems:
        explanation = Explanation("row", "target", "", "fail")
        find_causes(RecordedRun(oracle, target, trace.outputs, judgement, trace.scores), Runners(), explanation)
        cause = explanation.causes[0].cause
        named = "named" if cause in run["cause"].split() else "unknown" if cause == "unknown" else f"misnamed {cause}"
    facts = {key: run[key] for key in ("name", "model", "engine", "dtype", "attention", "fault", "logprobs")}
    used = f"{closest.name} {closest.used:.0%} ({closest.where})" if closest else ""
    if run["logprobs"] == 10 and run["dtype"] != "float32":
        facts["peers"] = peers(oracle, trace)
    return facts | {"verdict": verdict, "named": named, "used": used, "said": said.splitlines()[:1]}


def counts(outcomes):
    groups = defaultdict(Counter)
    for each in outcomes:
        count = groups["wrong" if each["fault"] else "correct", -each["logprobs"]]
        count.update(["runs", each["verdict"], (each["named"] or "").partition(" ")[0]])
    columns = ["runs", "pass", "inconclusive", "fail", "named", "unknown", "misnamed"]
    rows = [[kind, str(-fewer), *(str(count[name]) for name in columns)] for (kind, fewer), count in groups.items()]
    return table([["engines", "log-probabilities", *columns], *sorted(rows)])


def peer_counts(outcomes):
    """Return how many 16-bit runs with ten log-probabilities each rule fails."""
    rows = [["16-bit engines", "runs", "exact IDs", "top 5", "0.5 nats", "parity"]]
    for kind, is_wrong in (("correct", False), ("wrong", True)):
        runs = [each for each in outcomes if "peers" in each and bool(each["fault"]) == is_wrong]
        failed = zip(*([*each["peers"], each["verdict"] == "fail"] for each in runs), strict=True)
        rows += [[kind, str(len(runs)), *(str(sum(rule)) for rule in failed)]] if runs else []
    return table(rows)


def changes(before, after):
    """Yield each fault that one judge caught and the other did not, and each cause that is newly misnamed."""
    known = {(each["name"], each["logprobs"]): each for each in before}
    for new in after:
        if not new["fault"] or not (old := known.get((new["name"], new["logprobs"]))):
            continue
        if (old["verdict"] == "fail") != (new["verdict"] == "fail"):
            yield "gained" if new["verdict"] == "fail" else "lost", new, old
        if (new["named"] or "").startswith("misnamed") and new["named"] != old["named"]:
            yield f"newly {new['named']}", new, old


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("half", choices=["tuning", "held-out"])
    parser.add_argument("--save", type=Path, help="Keep each outcome in this file.")
    parser.add_argument("--against", type=Path, help="Compare with the outcomes that another release saved.")
    parser.add_argument("--list", action="store_true", help="Also list the inconclusive runs and the faults gained.")
    parser.add_argument("--wrong", action="store_true", help="Judge only the wrong engines.")
    arguments = parser.parse_args()
    outcomes = [
        outcome(*each) for each in traces(arguments.folder / arguments.half) if each[0]["fault"] or not arguments.wrong
    ]
    if arguments.save:
        arguments.save.write_text(json.dumps(outcomes))
    for each in outcomes:
        if not each["fault"] and each["verdict"] in ("fail", "inconclusive" if arguments.list else "fail"):
            print(f"{each['verdict']}: {each['name']}, {each['logprobs']}: {each['used']}", *each["said"])
    print(*counts(outcomes), *peer_counts(outcomes), sep="\n")
    if arguments.against:
        found = list(changes(json.loads(arguments.against.read_text()), outcomes))
        for change, new, old in found:
            if change != "gained" or arguments.list:
                print(f"{change}: {new['name']}, {new['logprobs']}: {new['used']}; before, {old['used']}")
        print(dict(Counter(change for change, _, _ in found)))


if __name__ == "__main__":
    main()

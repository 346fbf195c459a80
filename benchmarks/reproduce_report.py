"""Turns reproduce.py's records into Markdown tables and a plot."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import reproduce_plan as plan
from reproduce_plan import ACCURACY, LAUNCH, QUIRE, SHAPES, SWEEP, TIMED, VLLM, Record, matching, runs_of

Row = Sequence[str]
Place = tuple[str, str, str | None]  # shape, job, engine
APART = "not compared: different hosts"


@dataclass
class Pair:
    """The runs of two figures that are set against each other. Either may have none."""

    ours: list[Record]
    theirs: list[Record]
    across_hosts: bool

    @property
    def apart(self) -> bool:
        return bool(self.ours and self.theirs) and self.ours[0]["host"] != self.theirs[0]["host"]

    def ratio(self, figure: str) -> float | None:
        ours, theirs = median(self.ours, figure), median(self.theirs, figure)
        return ours / theirs if ours is not None and theirs and (self.across_hosts or not self.apart) else None

    def speedup(self, job: str) -> float | None:
        ratio = self.ratio(headline(job))
        return 1 / ratio if ratio and headline(job) != "output_tokens_per_s" else ratio

    def verdict(self, text: str) -> str:
        if not self.apart:
            return text
        return f"{text} (different hosts)".strip() if self.across_hosts else APART


def median(runs: list[Record], figure: str) -> float | None:
    return statistics.median(run[figure] for run in runs) if runs and figure in runs[0] else None


def headline(job: str) -> str:
    return "start_s" if job == LAUNCH else "ttft_ms" if TIMED[job].output == 1 else "output_tokens_per_s"


def show(value: float | None, form: str = "{:.2f}") -> str:
    return "" if value is None else form.format(value)


def show_headline(runs: list[Record], job: str) -> str:
    value = median(runs, headline(job))
    rate = "{:,.0f}" if (value or 0) >= 100 else "{:.1f}"
    return show(value, {"start_s": "{:.2f} s", "ttft_ms": "{:,.1f} ms"}.get(headline(job), rate))


def met(good: bool) -> str:
    return "met" if good else "**missed**"


def table(title: str, head: Row, rows: Sequence[Row]) -> str:
    """Leaves out a column that is empty, and a table that is."""
    columns = [i for i in range(len(head)) if any(row[i] for row in rows)]
    lines = [f"| {' | '.join(row[i] for i in columns)} |" for row in (head, *rows)]
    return "\n".join([f"### {title}\n", lines[0], "|---" * len(columns) + "|", *lines[1:], "\n"]) if rows else ""


class Report:
    def __init__(self, records: list[Record], across_hosts: bool) -> None:
        self.records, self.across_hosts = records, across_hosts
        self.used: dict[tuple[str, ...], dict[str, None]] = {}  # the jobs shown, by where they were measured

    def candidates(self, shape: str, job: str, engine: str | None) -> list[list[Record]]:
        """The runs of each host and build, newest first."""
        runs = runs_of(self.records, job, shape=shape, engine=engine)
        sources = dict.fromkeys((run["host"], run["build"]) for run in sorted(runs, key=lambda run: run["time"])[::-1])
        return [matching(runs, host=host, build=build) for host, build in sources]

    def pair(self, ours: Place, theirs: Place) -> Pair:
        """The newest two of one host, and of one build if the engine is the same; or else the newest of each."""
        left, right = self.candidates(*ours), self.candidates(*theirs)
        same = ("host", "build") if ours[2] == theirs[2] else ("host",)
        together = ((a, b) for a in left for b in right if all(a[0][key] == b[0][key] for key in same))
        a, b = next(together, (next(iter(left), []), next(iter(right), [])))
        for run in a[:1] + b[:1]:
            source = (run["host"], run["card"], run["engine"], f"`{run['build']}`")
            self.used.setdefault(source, {})[f"{run['shape']}/{run['job']}"] = None
        return Pair(a, b, self.across_hosts)

    def rivals(self, shape: str, job: str) -> Pair:
        return self.pair((shape, job, QUIRE), (shape, job, SHAPES[shape].rival))

    def speed_rows(self, name: str) -> Iterator[Row]:
        shape = SHAPES[name]
        for job, target in shape.targets.items():
            pair, work = self.rivals(name, job), TIMED[job]
            speedup, value, share = pair.speedup(job), median(pair.ours, headline(job)), None
            if value and job in shape.floors and pair.ours[0]["card"] == plan.FLOOR_CARD:
                share = (value / shape.floors[job]) ** (-1 if work.output == 1 else 1)
            tails = {"p99 gap": pair.ratio("gap_p99_ms"), "p99 TTFT": pair.ratio("ttft_p99_ms")}
            verdict = ""
            if target and speedup:
                faults = ["speed"] if speedup < target and (share or 0) < shape.enough_of_floor else []
                if shape.rival == VLLM:
                    faults += [tail for tail, ratio in tails.items() if (ratio or 0) > plan.MAX_TAIL_RATIO]
                verdict = f"{met(False)}: {', '.join(faults)}" if faults else met(True)
            if pair.ours or pair.theirs:
                yield (
                    *(f"`{job}`", str(work.clients), f"{work.prompt:,} / {work.output:,}"),
                    *(show_headline(pair.ours, job), show_headline(pair.theirs, job)),
                    *(show(speedup), show(target, "{:g}"), show(share, "{:.0%}"), *map(show, tails.values())),
                    *(f"{len(pair.ours)} / {len(pair.theirs)}", pair.verdict(verdict)),
                )

    def server_rows(self) -> Iterator[Row]:
        pair = self.rivals("fp8", LAUNCH)
        if pair.ours or pair.theirs:
            speedup = pair.speedup(LAUNCH)
            verdict = f"{speedup:.1f} times: {met(speedup >= plan.LAUNCH_TARGET)}" if speedup else ""
            starts = (show_headline(runs, LAUNCH) for runs in (pair.ours, pair.theirs))
            title = f"Launch to first token, warm ({len(pair.ours)} / {len(pair.theirs)} runs)"
            yield (title, *starts, f"{plan.LAUNCH_TARGET} times", pair.verdict(verdict))

        for name, shape in SHAPES.items():
            # A checkpoint that was just made is in the page cache too, so any start counts.
            starts_made = matching(self.records, shape=name, job=LAUNCH, engine=QUIRE)
            if shape.max_launch_s and starts_made:
                verdict = met(starts_made[-1]["start_s"] <= shape.max_launch_s)
                latest = show_headline(starts_made[-1:], LAUNCH)
                yield (f"Launch to first token: {shape.title}", latest, "", f"{shape.max_launch_s:g} s", verdict)

        # These need no rival, so each engine's are from where it ran last.
        last = [matching(self.records, shape="fp8", engine=engine) for engine in (QUIRE, VLLM)]
        last = [matching(runs, host=runs[-1]["host"], build=runs[-1]["build"]) if runs else [] for runs in last]
        memory = [max((run["host_memory_gb"] for run in runs if run["job"] in TIMED), default=None) for runs in last]
        if any(memory):
            verdict = met(memory[0] < plan.MAX_HOST_GB) if memory[0] else ""
            sizes = (show(size, "{:.2f} GB") for size in memory)
            yield ("Host memory beside the checkpoint", *sizes, f"under {plan.MAX_HOST_GB} GB", verdict)
        for title, figure in (("first token", "ttft_ms"), ("last token", "total_ms")):
            starts_of = (matching(runs, job=LAUNCH) for runs in last)
            times = [(median(runs, f"first_{figure}"), median(runs, f"later_{figure}")) for runs in starts_of]
            cells = [show(first, "{:.1f} / ") + show(later, "{:.1f} ms") for first, later in times]
            first, later = times[0]
            verdict = met(first <= plan.MAX_FIRST_REQUEST_RATIO * later) if first and later else ""
            if any(cells):
                yield (f"First / later requests, {title}", *cells, f"{plan.MAX_FIRST_REQUEST_RATIO} times", verdict)

    def cost_rows(self) -> Iterator[Row]:
        costs = [(f"`{job}` against `chat`", "fp8", job, "chat", most) for job, most in plan.MAX_COSTS.items()]
        for job in SHAPES["invariant"].targets:
            costs.append((f"`--batch-invariant` on `{job}`", "invariant", job, job, plan.MAX_INVARIANT_COST))
        for title, shape, job, baseline, most in costs:
            pairs = [self.pair((shape, job, engine), ("fp8", baseline, engine)) for engine in (QUIRE, VLLM)]
            losses = [None if (kept := pair.speedup(job)) is None else 1 - kept for pair in pairs]
            cells = [pair.verdict(show(loss, "{:.1%}")) for pair, loss in zip(pairs, losses, strict=True)]
            verdict = "" if losses[0] is None else met(losses[0] < most)
            if cells[0] and pairs[0].ours[0]["build"] != pairs[0].theirs[0]["build"]:
                cells[0], verdict = "not compared: different builds", ""
            if any(cells):
                yield (f"Cost of {title}", *cells, f"under {most:.0%}", verdict)

    def accuracy_rows(self) -> Iterator[Row]:
        for name, shape in SHAPES.items():
            for run in self.rivals(name, ACCURACY).ours[-1:]:
                ratios = ", ".join(f"{path} {ratio:.2f}" for path, ratio in run["kl_ratios"].items())
                yield (shape.title, ratios, run.get("expert_use", ""), met(run["passed"]))

    def sweep(self) -> dict[int, Pair]:
        pairs = {TIMED[job].clients: self.rivals("fp8", job) for job in SWEEP}
        if not any(pair.ours or pair.theirs for pair in pairs.values()):
            return {}
        pairs[TIMED["chat"].clients] = self.rivals("fp8", "chat")
        return {clients: pair for clients, pair in sorted(pairs.items()) if pair.ours or pair.theirs}


def curve_point(runs: list[Record]) -> tuple[float, float]:
    """Milliseconds for each output token of a request, and output tokens a second of all."""
    return median(runs, "tpot_ms") or 0, median(runs, "output_tokens_per_s") or 0


def plot(sweep: dict[int, Pair], note: str, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for engine, side, offset in ((QUIRE, "ours", (-14, 4)), (VLLM, "theirs", (5, -10))):
        points = {clients: curve_point(runs) for clients, pair in sweep.items() if (runs := getattr(pair, side))}
        if points:
            (line,) = axes.plot(*zip(*points.values(), strict=True), marker="o", label=engine)
        for clients, point in points.items():
            axes.annotate(str(clients), point, offset, textcoords="offset points", size=8, color=line.get_color())
    axes.set(xlabel="Median time per output token, ms", ylabel="Output tokens per second", xlim=0, ylim=0)
    axes.set_title(f"1,000 tokens in and 256 out, by number of clients\n{note}", size=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "quire"}):
        figure.savefig(file, metadata={"Date": None})


def sweep_section(sweep: dict[int, Pair], across_hosts: bool, folder: Path) -> str:
    rows = []
    for clients, pair in sweep.items():
        cells = ["{1:,.0f} at {0:.2f} ms".format(*curve_point(r)) if r else "" for r in (pair.ours, pair.theirs)]
        rows.append((str(clients), *cells, show(pair.speedup("chat")), pair.verdict("")))
    text = table("Throughput against time per output token", ("Clients", QUIRE, VLLM, "Ratio", "Note"), rows)
    machines = {run["host"]: run["card"] for pair in sweep.values() for run in pair.ours + pair.theirs}
    (folder / "sweep.svg").unlink(missing_ok=True)
    if len(machines) > 1 and not across_hosts:
        return f"{text}There is no plot: the points are from different hosts.\n\n"
    if sweep:
        note = ", ".join(sorted(set(machines.values()))) + (", different hosts" if len(machines) > 1 else "")
        plot(sweep, note, folder / "sweep.svg")
        text += "![Throughput against latency](sweep.svg)\n\n"
    return text


def write_report(records: list[Record], folder: Path, across_hosts: bool) -> str:
    report, text = Report(records, across_hosts), ""
    for name, shape in SHAPES.items():
        if shape.rival:
            head = ["Workload", "Clients", "Prompt / output", QUIRE, shape.rival, "Ratio", "Target", "Of floor"]
            head += ["p99 gap ratio", "p99 TTFT ratio", "Runs", "Result"]
            text += table(shape.title, head, list(report.speed_rows(name)))
    rows = [*report.server_rows(), *report.cost_rows()]
    text += table("Start, memory and features", ("Figure", QUIRE, VLLM, "Target", "Result"), rows)
    text += sweep_section(report.sweep(), across_hosts, folder)
    head = ["Shape", "KL over that of rounding alone", "An expert's tokens, in even shares", "Result"]
    text += table("Accuracy", head, list(report.accuracy_rows()))
    rows = [(*source, ", ".join(jobs)) for source, jobs in report.used.items()]
    text += table("Sources", ("Host", "Card", "Engine", "Build", "Jobs"), rows)
    (folder / "report.md").write_text(text.rstrip() + "\n")
    return text

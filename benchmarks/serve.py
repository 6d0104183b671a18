"""Time whole models in vLLM, with and without briskmoe's plug-in, on one GPU. Weights are random."""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import serve_engine
from briskmoe.kernels.runtime.workers import Worker, WorkerError
from briskmoe.tools.bench.report import markdown
from serve_engine import CELLS, EXPERTS_ALONE, MODELS

BASELINE = "0"
ANSWER_SECONDS = 120


class RemoteEngine:
    """An engine in a process of its own, because a process has the plug-in either on or off."""

    def __init__(self, model, setting, args):
        self.model, self.setting, self.args = model, setting, args
        self.log, self.worker = args.out / f"{model}-{setting}.log", Worker(start_method="spawn")

    def start(self, folder, make_engine):
        """Returns what the engine says about itself."""
        args = self.args
        options = dict(model=self.model, layer_share=args.layers, attention_backend=args.attention_backend)
        setup = self.setting, folder / self.log.stem, self.log, make_engine, options
        facts = self._call(serve_engine.start, *setup, timeout=args.start_limit)
        if facts["served_layers"] != (0 if self.setting == BASELINE else facts["layers"]):
            raise self._failure(f"had {facts['served_layers']} served layers")
        return facts

    def measure(self, cell):
        return self._call(serve_engine.measure, cell, timeout=ANSWER_SECONDS)

    def _call(self, job, *arguments, timeout):
        try:
            return self.worker.call(job, *arguments, timeout=timeout)
        except WorkerError as error:
            raise self._failure(f"stopped ({error})") from None

    def _failure(self, what):
        self.worker.stop()
        return WorkerError(f"{self.model} with BRISKMOE_VLLM={self.setting} {what}; see {self.log}")


def measure_in_turns(engines, rounds):
    """{setting: {cell: samples}}. The order reverses in each round, so that drift falls on all alike."""
    samples = {setting: {cell: [] for cell in CELLS} for setting in engines}
    for cell in CELLS:
        for turn in range(rounds):
            for setting in reversed(engines) if turn % 2 else engines:
                samples[setting][cell].append(engines[setting].measure(cell))
    return samples


def summarize(started, samples):
    """One record for each setting of a model, with the medians of its samples."""
    records = []
    for setting, facts in started.items():
        cells = {
            cell: {figure: statistics.median(sample[figure] for sample in rounds) for figure in rounds[0]}
            | {"rounds": rounds}
            for cell, rounds in samples[setting].items()
        }
        correlation = statistics.correlation(facts["logprobs"], started[BASELINE]["logprobs"])
        records.append(facts | {"setting": setting, "correlation": correlation, "cells": cells})
    return records


def describe(records):
    def step_time(cell):
        return f"{'' if cell['host_ahead'] > 0.5 else '≤'}{cell['gpu_ms']:.2f}"

    baselines = {record["model"]: record for record in records if record["setting"] == BASELINE}
    rates, steps, notes, gains = [], [], [], {}
    for record in (record for record in records if record["setting"] != BASELINE):
        base, name = baselines[record["model"]], f"{record['model']}, BRISKMOE_VLLM={record['setting']}"
        rates.append([name])
        steps.append([name])
        for cell in CELLS:
            ours, theirs = record["cells"][cell], base["cells"][cell]
            gain, gpu_gain = ours["tokens_per_s"] / theirs["tokens_per_s"], theirs["gpu_ms"] / ours["gpu_ms"]
            rates[-1].append(f"{ours['tokens_per_s']:.0f} / {theirs['tokens_per_s']:.0f} ({gain:.2f})")
            steps[-1].append(f"{step_time(ours)} / {step_time(theirs)} ({gpu_gain:.2f})")
            gains.setdefault((record["setting"], cell.split()[0]), []).append((gain, gpu_gain))
        notes.append(
            f"- {name}: {record['layers']} layers, with {record['dense_layers']} linear layers and "
            f"{record['shared_experts']} shared experts served; started in {record['start_s']:.0f} s against "
            f"{base['start_s']:.0f}; log-probabilities correlate {record['correlation']:.3f}."
        )
    for (setting, phase), pairs in gains.items():
        wall, gpu = map(statistics.geometric_mean, zip(*pairs))
        notes.append(
            f"- BRISKMOE_VLLM={setting}, {phase}: {wall:.3f}× by the clock and {gpu:.3f}× by GPU time "
            f"(geometric mean of {len(pairs)} cells)."
        )
    sections = [
        "{card}, vLLM {vllm}, torch {torch}, Triton {triton}.".format_map(records[0]),
        f"Attention: {records[0]['attention']}. Missing from a full install: "
        f"{', '.join(records[0]['absent']) or 'nothing'}.",
        "Tokens a second, as briskmoe / vLLM (speed-up):",
        markdown(["Model", *CELLS], rates),
        "The GPU's time for one step in ms, as briskmoe / vLLM (speed-up):",
        markdown(["Model", *CELLS], steps),
        "\n".join(notes),
    ]
    return "\n\n".join(sections)


def measure_model(model, args, make_engine):
    """Its engines start together, and leave the GPU to the next model's."""
    engines = {each: RemoteEngine(model, each, args) for each in (BASELINE, *args.settings)}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        threads = stack.enter_context(ThreadPoolExecutor(len(engines)))
        for engine in engines.values():
            stack.callback(engine.worker.stop)
        started = threads.map(lambda engine: engine.start(folder, make_engine), engines.values())
        facts = dict(zip(engines, started))
        return summarize(facts, measure_in_turns(engines, args.rounds))


def compare(args, make_engine=serve_engine.Engine):
    """Prints the tables, writes serve.json, and returns the exit status. One model may fail alone."""
    args.out.mkdir(parents=True, exist_ok=True)
    records = []
    for model in dict.fromkeys(args.models):
        try:
            records += measure_model(model, args, make_engine)
            (args.out / "serve.json").write_text(json.dumps(records))
        except WorkerError as failure:
            print(f"FAILED: {failure}", file=sys.stderr)
    if records:
        print(describe(records))
    return int({record["model"] for record in records} != set(args.models))


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--settings",
        nargs="+",
        choices=("1", "a16", "a8", EXPERTS_ALONE),
        default=["1"],
        help=f"of BRISKMOE_VLLM, beside 0; {EXPERTS_ALONE} is 1 with BRISKMOE_DENSE=0",
    )
    parser.add_argument("--layers", type=float, default=1, help="share of the layers; all take 67 GB")
    parser.add_argument("--rounds", type=int, default=4, help="turns that each engine takes at each cell")
    parser.add_argument("--attention-backend", default="TRITON_ATTN")
    parser.add_argument("--start-limit", type=float, default=600, help="seconds for an engine to start")
    parser.add_argument("--out", type=Path, required=True, help="folder for serve.json and the engines' logs")
    args = parser.parse_args(arguments)
    if not 0 < args.layers <= 1:
        parser.error(f"--layers: got {args.layers}; expected a share above 0 and at most 1")
    if args.rounds < 1:
        parser.error(f"--rounds: got {args.rounds}; expected at least 1")
    return args


if __name__ == "__main__":
    sys.exit(compare(parse_arguments()))

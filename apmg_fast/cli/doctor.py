"""`doctor`."""

from __future__ import annotations

import argparse
from typing import Any

from apmg_fast.cli.options import add_json, command, print_json, print_table


def doctor(options: argparse.Namespace) -> int:
    """show versions, the device and each backend's state; on a GPU, check and time the kernels"""
    from apmg_fast.ops.diagnosis import diagnose

    report = diagnose(options.device)
    if options.json:
        print_json(report)
    else:
        print_table(
            [
                *((name, version or "not installed") for name, version in report["versions"].items()),
                ("device", report["device"]),
            ]
        )
        print()
        word = {True: "yes", False: "no"}
        states = [
            (name, word[s["built"]], word[s["usable"]], s["reason"] or "") for name, s in report["backends"].items()
        ]
        print_table([("backend", "built", "usable", "why not"), *states])
        for verdict in report["verdicts"]:
            print(f"\n{verdict['call']}")
            times = [(name, f"{time:g} us") for name, time in verdict["microseconds"].items()]
            results = [*times, *verdict["faults"].items()]
            print_table([("*" if name == verdict["choice"] else " ", name, result) for name, result in results])
        if report["verdicts"]:
            print(f"\n`auto` uses those with a *. To measure again, delete {report['verdicts_folder']}")
    return 1 if any(verdict["faults"] for verdict in report["verdicts"]) else 0


def register(commands: Any) -> None:
    parser = command(commands, "doctor", doctor)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add_json(parser)

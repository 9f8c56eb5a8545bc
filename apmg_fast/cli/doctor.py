"""`doctor`."""

from __future__ import annotations

import argparse
from typing import Any

from apmg_fast.cli.options import add_json, command, print_json, print_table


def doctor(options: argparse.Namespace) -> int:
    """show versions, the device and each backend's state; on a GPU, check the kernels"""
    from apmg_fast.ops.diagnosis import diagnose

    report = diagnose(options.device)
    checks = [(name, *check) for name, state in report["backends"].items() for check in state["checks"].items()]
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
        if checks:
            print()
            print_table(checks)
    return 1 if any(result != "ok" for _, _, result in checks) else 0


def register(commands: Any) -> None:
    parser = command(commands, "doctor", doctor)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add_json(parser)

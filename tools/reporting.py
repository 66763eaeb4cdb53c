"""What every benchmark writes: a table on standard output, and JSON and plots in a folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edge_adapt import device


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown, with a column for every key."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, ["---"] * len(columns), *([_cell(row.get(name)) for name in columns] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) < 10 else f"{value:.1f}"
    return "" if value is None else str(value)


def publish(out: Path, name: str, tables: Sequence[Sequence[Mapping[str, Any]]], details: Any) -> None:
    text = "\n\n".join([f"Processor: {device.processor()}", *(table(rows) for rows in tables if rows)])
    print(text)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"{name}.md").write_text(text + "\n", encoding="utf-8")
    report = {"processor": device.processor(), "tables": tables, "details": details}
    (out / f"{name}.json").write_text(json.dumps(report, indent=1, default=float), encoding="utf-8")

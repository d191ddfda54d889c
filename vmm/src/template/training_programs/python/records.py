import json
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple


class Priority(IntEnum):
    LOW = 1
    HIGH = 2


class Span(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True, order=True)
class Task:
    priority: Priority
    title: str
    span: Span | None = None

    def describe(self) -> dict[str, Any]:
        return {"title": self.title, "priority": self.priority.name, "span": self.span}


tasks = sorted([Task(Priority.HIGH, "ship", Span(1, 4)), Task(Priority.LOW, "tidy")])
print(replace(tasks[0], title="sweep"))
print(json.loads(json.dumps([task.describe() for task in tasks])))

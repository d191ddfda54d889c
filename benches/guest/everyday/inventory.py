from dataclasses import asdict, dataclass, field
from typing import Optional


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 0
    tags: list[str] = field(default_factory=list)


def find(items: list[Item], name: str) -> Optional[Item]:  # noqa: UP045
    return next((item for item in items if item.name == name), None)


items = [Item("bolt", 0.25, 120, ["metal"]), Item("plank", 7.5, 8), Item("glue", 3.2, 2)]
print(f"total: {sum(item.price * item.quantity for item in items):.2f}")
print(find(items, "plank"))
print(asdict(items[0]))

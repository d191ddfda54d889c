from abc import ABC, abstractmethod
from enum import Enum, auto


class Light(Enum):
    RED = auto()
    GREEN = auto()
    AMBER = auto()


class Controller(ABC):
    @abstractmethod
    def after(self, light: Light) -> Light: ...


class Cycle(Controller):
    def after(self, light: Light) -> Light:
        return Light(light.value % len(Light) + 1)


print([Cycle().after(light).name for light in Light])

"""For a Python context: the event loop. One serves all cells, so tasks outlast their cell."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Coroutine


class EventLoop:
    def __init__(self) -> None:
        self.loop: AbstractEventLoop | None = None
        # Whether an interrupt is cancelling the cell's task.
        self.is_cancelling = False

    def run(self, coroutine: "Coroutine[object, object, object]") -> object:
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        except BaseException:
            if not task.cancel():
                raise
            self.is_cancelling = True
            try:
                self.loop.run_until_complete(asyncio.wait([task]))
            finally:
                self.is_cancelling = False
            if task.cancelled():
                raise
        return task.result()

    def run_until_readable(self, descriptor: int) -> None:
        """Lets the tasks and servers that cells have started go on between cells."""
        loop = self.loop
        if loop is None or loop.is_closed() or loop.is_running():
            return
        loop.add_reader(descriptor, loop.stop)
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):  # A task raised it, and holds it as its result.
            pass
        finally:
            loop.remove_reader(descriptor)

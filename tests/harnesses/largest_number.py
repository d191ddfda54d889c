"""A taskset for verifiers in the image of task/environment, with a scripted solution."""

import verifiers.v1 as vf

__all__ = ["LargestNumberTaskset"]


class LargestNumberTask(vf.Task[vf.TaskData]):
    async def validate(self, runtime: vf.Runtime) -> bool:
        await runtime.run(["bash", "-c", 'tail -n 1 sorted.txt >"$ANSWER_FILE"'], {})
        return await self.is_right(runtime) == 1

    @vf.reward(weight=1.0)
    async def is_right(self, runtime: vf.Runtime) -> float:
        return float((await runtime.run(["cat", "answer.txt"], {})).stdout == "42\n")


class LargestNumberTaskset(vf.Taskset[LargestNumberTask, vf.TasksetConfig]):
    def load(self) -> list[LargestNumberTask]:
        data = vf.TaskData(idx=0, prompt="Write the largest number in sorted.txt to answer.txt.")
        return [LargestNumberTask(data, self.config.task)]

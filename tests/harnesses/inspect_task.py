"""Has Inspect build the task's Dockerfile, run a scripted solver, and print the score."""

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox


@solver
def scripted():
    async def solve(state, generate):
        await sandbox().write_file("solve.sh", "tail -n 1 /app/sorted.txt")
        state.output.completion = (await sandbox().exec(["bash", "solve.sh"])).stdout
        return state

    return solve


task = Task(
    dataset=[Sample("Which number is the largest?", target="42")],
    solver=scripted(),
    scorer=match(),
    sandbox=("e2b", "task/environment/Dockerfile"),
)
[log] = eval(task, model="mockllm/model", display="none")
assert log.results, log.error
print(log.results.scores[0].metrics["accuracy"].value)

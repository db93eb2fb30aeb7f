"""The registry. A task is one module here, one file in `conf/task/`, and one line below."""

from typing import Any

from prep.tasks import convert, gguf_extract, hidden_states, merge, mix, samples, shard, split, tokenize
from prep.tasks.task import Task

TASKS: dict[str, Task[Any]] = {
    task.name: task
    for task in (
        tokenize.TASK,
        mix.TASK,
        shard.TASK,
        merge.TASK,
        convert.TASK,
        split.TASK,
        gguf_extract.TASK,
        samples.TASK,
        hidden_states.TASK,
    )
}

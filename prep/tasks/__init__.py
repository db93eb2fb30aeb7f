"""The registry. A task is one module here, one file in `conf/task/`, and one line below."""

from typing import Any

from prep.tasks import (
    convert,
    gguf_extract,
    hidden_states,
    inspect,
    merge,
    mix,
    pipeline,
    samples,
    shard,
    split,
    sync,
    tokenize,
    verify,
)
from prep.tasks.task import Command

_ALL: list[Command[Any]] = [
    tokenize.TASK,
    mix.TASK,
    shard.TASK,
    merge.TASK,
    convert.TASK,
    split.TASK,
    gguf_extract.TASK,
    samples.TASK,
    hidden_states.TASK,
    pipeline.TASK,
    inspect.TASK,
    verify.TASK,
    sync.TASK,
]
TASKS = {task.name: task for task in _ALL}

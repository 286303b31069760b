"""The variables that srun gives a task. `make test-cluster` holds plait against a real one."""


def as_task(rank, size, **others):
    """Of a step on one node, unless `others` say otherwise."""
    variables = {
        "JOB_ID": 7,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": size,
        "STEP_TASKS_PER_NODE": size,
        "STEP_NODELIST": "localhost",
        "NODEID": 0,
        "PROCID": rank,
        "LOCALID": rank,
    }
    return {f"SLURM_{name}": str(value) for name, value in (variables | others).items()}

"""Steps with no request behind them, run before the executor is ready."""

from tokenloom.v1 import common_pb2
from tokenloom_executor.cache.manager import BlockTables
from tokenloom_executor.cache.recurrent import Recurrence
from tokenloom_executor.running.model_runner import ModelRunner
from tokenloom_executor.scheduling.plan import Crop, Draws, Plan, TowerPieces
from tokenloom_executor.scheduling.sampling import DrawSpec, draw_record
from tokenloom_executor.scheduling.step import Step
from tokenloom_kernels.cuda.kernels import MAX_RECORDED_ROWS


def run_dummy_step(runner: ModelRunner, rows: int, pass_rows: int = 1) -> None:
    """Writes to block 0 and recurrent state 0, so nobody may hold them."""
    limits = runner.limits
    step = Step(limits, rows)
    spec = DrawSpec(draw_record(common_pb2.Sampling(), 0, limits.vocab_size, None))
    tables = BlockTables([[0]] * limits.layout.groups)
    while step.rows_left:
        zeros = [0] * min(pass_rows, step.rows_left)
        state = step.add_pass(zeros, 0, tables, 0)
        if limits.recurrent:
            step.add_recurrence(Recurrence(limits.recurrent.states, zeros))
        if step.draws_left:
            step.add_draw(state, spec, 0)
    step.save_state(0, state)
    runner.submit(step.plan)
    runner.sample(step.draws)
    runner.collect()


def warm_up(runner: ModelRunner) -> None:
    """Compiles the kernels, and on CUDA records the graphs."""
    if runner.overlaps and runner.kernels.name == "cuda":
        record_graphs(runner)
    else:
        run_dummy_step(runner, 1)
    if tower := runner.limits.tower:
        crop = Crop(tower.token_side, tower.token_side, [bytes(3 * tower.token_side**2)])
        runner.submit(Plan(tower_pieces=[TowerPieces(0, tower.pieces(1), 0, crop)], dropped_features=[0]))
        runner.sample(Draws())
        runner.collect()


def record_graphs(runner: ModelRunner) -> None:
    """Of each size, with and without prompts. The largest go first, so that the rest reuse their memory."""
    limits = runner.limits
    largest = min(limits.rows, MAX_RECORDED_ROWS)
    sizes = {min(runner.kernels.padded(rows), largest) for rows in range(1, largest + 1)}
    for rows in sorted(sizes, reverse=True):
        run_dummy_step(runner, rows, pass_rows=2)
        if rows <= limits.draws:
            run_dummy_step(runner, rows)

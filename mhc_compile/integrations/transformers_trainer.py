"""Gives transformers' `Trainer`, and those built on it, the routing's parameter groups and the monitor's numbers."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from mhc_compile.runtime.training import param_groups


class _Watching(TrainerCallback):
    """Has the monitor on only during the steps that are logged."""

    def __init__(self, monitor_of: Callable[[Any], Any], model: Any) -> None:
        self.monitor_of, self.monitor = monitor_of, monitor_of(model)

    def on_train_begin(self, *args: Any, model: Any, **_: Any) -> None:
        """`model_init` builds another model for each run."""
        self.monitor = self.monitor_of(model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, every = state.global_step + 1, state.logging_steps
        if args.logging_strategy != "steps" or step % every == 0 or (step == 1 and args.logging_first_step):
            self.monitor.start()

    def on_step_end(self, *args: Any, **_: Any) -> None:
        self.monitor.stop()


def prepare(trainer: Any, monitor_of: Callable[[Any], Any], **groups: Any) -> None:
    if trainer.optimizer is not None:
        raise ValueError("This trainer has an optimizer already. Build that from mhc.param_groups, or leave it out.")
    create, log, watching = trainer.create_optimizer, trainer.log, _Watching(monitor_of, trainer.model)

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        if trainer.optimizer is None:
            settings = {"weight_decay": trainer.args.weight_decay, "lr": trainer.args.learning_rate} | groups
            given = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
                trainer.args, trainer.model
            )
            trainer.optimizer = given[0](param_groups(trainer.model, **settings), **given[1])
        return create(*args, **kwargs)

    def log_with_routing(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= {name: value for name, value in watching.monitor.scalars().items() if name.count("/") == 1}
        log(logs, *args, **kwargs)

    trainer.create_optimizer, trainer.log = create_optimizer, log_with_routing
    trainer.add_callback(watching)

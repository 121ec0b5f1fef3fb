import transformers

import mhc_compile as mhc
from tests.helpers import llama
from tests.zoo import tokens


def test_a_trainer_gets_the_groups_and_logs_the_monitors_numbers(tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(8)["input_ids"]]
    settings = dict(max_steps=4, logging_steps=2, learning_rate=1e-3, save_strategy="no", report_to=[], use_cpu=True)
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    trainer = transformers.Trainer(model_init=lambda: mhc.transform(llama()), args=arguments, train_dataset=data)
    mhc.for_trainer(trainer, routing_lr=3e-2).train()
    routing = {parameter for _, parameter in mhc.routing_parameters(trainer.model)}
    for group in trainer.optimizer.param_groups:
        assert {3e-2 if parameter in routing else 1e-3 for parameter in group["params"]} == {group["initial_lr"]}
    spreads = [entry["mhc/spread"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(spreads) == 2 and 0 < spreads[0] < spreads[1]

"""transformers' Trainer, with an EMA in a callback."""

import json

from common import Net, Points, Stream, finish, options, os, reach, seed, stepped, torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Average(TrainerCallback):
    weights = None

    def on_step_end(self, args, state, control, model, **_):
        self.weights = self.weights or [weight.detach().clone() for weight in model.parameters()]
        for average, weight in zip(self.weights, model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)
        stepped(state.global_step)


class SlowSaver(Trainer):
    def _save_optimizer_and_scheduler(self, folder):
        reach(f"own save {self.state.global_step}")
        super()._save_optimizer_and_scheduler(folder)


def main(args):
    seed()
    settings = TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=3,
        max_steps=9 if args.stream else -1,
        learning_rate=0.01,
        warmup_steps=2,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=True,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        dataloader_num_workers=args.workers,
        dataloader_persistent_workers=args.persistent,
        dataloader_pin_memory=False,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        report_to=[],
        disable_tqdm=True,
    )
    callbacks = [average := Average()]
    if args.callback and "JOB" in os.environ:
        import stepsafe

        callbacks.append(stepsafe.TrainerCallback(os.environ["JOB"], **json.loads(os.environ["OPTIONS"])))
    data = Stream(20) if args.stream else Points(18 * settings.world_size)
    trainer = SlowSaver(Net(), settings, train_dataset=data, eval_dataset=Points(12), callbacks=callbacks)
    resume = get_last_checkpoint("out") if args.resume and os.path.isdir("out") else None
    outcome = trainer.train(resume_from_checkpoint=resume)
    last = trainer.evaluate()["eval_loss"]
    timed = ("runtime", "per_second")
    history = [
        {key: value for key, value in row.items() if not key.endswith(timed)} for row in trainer.state.log_history
    ]
    finish(trainer.model, average.weights, history, outcome.training_loss, last, torch.tensor(outcome.global_step))


if __name__ == "__main__":
    main(options())

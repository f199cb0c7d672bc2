"""Scoring the model in training on the run's validation data."""

from shoestring.inference.evaluate import accuracy, evaluate
from shoestring.training.feedback.policy import RunPolicy
from shoestring.training.run import Run


def validate(run: Run, policy: RunPolicy, step: int) -> dict[str, float]:
    """The fields of a row of metrics.jsonl."""
    batches = run.data.dataset.evaluation(run.recipe.batch, run.settings.eval_tokens)
    if run.recipe.feedback:
        return policy.validate(batches)
    if run.data.labels:
        result = accuracy(run.engine, batches)
    else:
        result = evaluate(run.engine, batches, run.data.tokenizer, step=None if step else 0)
    scores = {"val_loss": result.loss, "val_bpb": result.bpb, "val_accuracy": result.accuracy}
    return {name: value for name, value in scores.items() if value is not None}
